# For configs in the pure Python style, to be imported under `with read_base():`. See configs/_base_/batchblame.py.
__import__("mmseg_plugin.attach").attach.guard_marked_runners()

batchblame = dict(on_error=None)
