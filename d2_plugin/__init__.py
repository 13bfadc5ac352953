"""batchblame for Detectron2. Importing it patches nothing."""

from importlib.util import find_spec

if find_spec("detectron2") is None:
    raise ModuleNotFoundError("d2_plugin needs Detectron2, which is not installed here", name="detectron2")

from d2_plugin.adapter import load_batch
from d2_plugin.data.catalog import register_coco_instances, register_dataset, register_pascal_voc
from d2_plugin.hook import GuardHook
from d2_plugin.mapper import ValidatingMapper
from d2_plugin.trainer import GuardedTrainer

__all__ = [
    "GuardHook",
    "GuardedTrainer",
    "ValidatingMapper",
    "load_batch",
    "register_coco_instances",
    "register_dataset",
    "register_pascal_voc",
]
