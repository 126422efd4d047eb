"""YOLOv8n with AS-YOLO's settings."""

_base_ = [
    "../_base_/models/yolov8_n.py",
    "../_base_/datasets/dsa.py",
    "../_base_/schedules/paper.py",
    "../_base_/runtime.py",
]
input_channels = 3
