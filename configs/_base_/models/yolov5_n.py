"""YOLOv5n with anchors."""

_base_ = ["yolov5_s.py"]
model = dict(
    backbone=dict(widen_factor=0.25),
    neck=dict(widen_factor=0.25),
    bbox_head=dict(head_module=dict(widen_factor=0.25)),
)
