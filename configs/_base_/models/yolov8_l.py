"""YOLOv8l."""

_base_ = ["yolov8_n.py"]
model = dict(
    backbone=dict(deepen_factor=1.0, widen_factor=1.0, last_stage_out_channels=512),
    neck=dict(in_channels=[256, 512, 512], out_channels=[256, 512, 512], depth=3),
    bbox_head=dict(head_module=dict(in_channels=[256, 512, 512])),
)
