"""YOLOv8s with AID-YOLO's settings."""

_base_ = [
    "../_base_/models/yolov8_s.py",
    "../_base_/datasets/vedai1024.py",
    "../_base_/schedules/paper.py",
    "../_base_/runtime.py",
]
input_channels = 3
