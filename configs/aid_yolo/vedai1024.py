"""AID-YOLO on VEDAI 1024 in RGB: the paper's Tables 2 to 4."""

_base_ = [
    "../_base_/models/aid_yolo.py",
    "../_base_/datasets/vedai1024.py",
    "../_base_/schedules/paper.py",
    "../_base_/runtime.py",
]
input_channels = 3
