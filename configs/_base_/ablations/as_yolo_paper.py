"""All four modules, with the paper's narrow class branch."""

_base_ = ["../models/as_yolo.py"]
model = dict(bbox_head=dict(head_module=dict(variant="paper")))
