"""YOLOv8s with ghost convolutions."""

_base_ = ["yolov8_s.py"]
model = dict(
    backbone=dict(
        _delete_=True,
        type="mmtiny.GhostBackbone",
        input_channels=None,
        widths=[32, 64, 128, 256, 512],
        depths=[1, 2, 2, 1],
    ),
    neck=dict(type="mmtiny.GhostNeck"),
)
