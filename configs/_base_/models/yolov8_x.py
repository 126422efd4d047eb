"""YOLOv8x."""

_base_ = ["yolov8_n.py"]
model = dict(
    backbone=dict(deepen_factor=1.0, widen_factor=1.25, last_stage_out_channels=512),
    neck=dict(in_channels=[320, 640, 640], out_channels=[320, 640, 640], depth=3),
    bbox_head=dict(head_module=dict(in_channels=[320, 640, 640])),
)
