"""batchblame for MMSegmentation. Importing it registers two transforms and a hook, and patches nothing."""

from importlib.util import find_spec

if find_spec("mmseg") is None:
    raise ModuleNotFoundError("mmseg_plugin needs MMSegmentation, which is not installed here", name="mmseg")

from mmseg_plugin.adapter import load_batch
from mmseg_plugin.hook import GuardHook
from mmseg_plugin.transforms import ValidateAnnotations, ValidateTargets

__all__ = ["GuardHook", "ValidateAnnotations", "ValidateTargets", "load_batch"]
