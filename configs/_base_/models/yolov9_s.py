"""YOLOv9s, without the auxiliary branch."""

_base_ = ["yolov8_s.py"]
model = dict(
    backbone=dict(
        _delete_=True, type="mmtiny.YOLOv9Backbone", input_channels=None, widths=[32, 64, 128, 192, 256]
    ),
    neck=dict(type="mmtiny.YOLOv9Neck", in_channels=[128, 192, 256], out_channels=[128, 192, 256], depth=3),
    bbox_head=dict(head_module=dict(in_channels=[128, 192, 256])),
)
