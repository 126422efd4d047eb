"""YOLOv8n with MLFF alone: max plus average pooling, and nearest upsampling."""

_base_ = ["../models/yolov8_n.py"]
model = dict(
    backbone=dict(out_indices=(1, 2, 3, 4)), neck=dict(type="mmtiny.MLFFNeck", in_channels=[32, 64, 128, 256])
)
