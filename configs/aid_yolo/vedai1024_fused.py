"""AID-YOLO on fused RGB and infrared, which the paper leaves as future work."""

_base_ = [
    "../_base_/models/aid_yolo.py",
    "../_base_/datasets/vedai1024_fused.py",
    "../_base_/schedules/paper.py",
    "../_base_/runtime.py",
]
