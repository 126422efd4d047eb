"""YOLOv8s with a fourth level at stride 4."""

_base_ = ["yolov8_s.py"]
model = dict(
    backbone=dict(out_indices=(1, 2, 3, 4)),
    neck=dict(in_channels=[64, 128, 256, 512], out_channels=[64, 128, 256, 512]),
    bbox_head=dict(head_module=dict(in_channels=[64, 128, 256, 512], featmap_strides=(4, 8, 16, 32))),
)
