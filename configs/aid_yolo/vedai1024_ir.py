"""AID-YOLO on VEDAI 1024 in infrared: the paper's Figures 12 and 13."""

_base_ = [
    "../_base_/models/aid_yolo.py",
    "../_base_/datasets/vedai1024_ir.py",
    "../_base_/schedules/paper.py",
    "../_base_/runtime.py",
]
input_channels = 3
