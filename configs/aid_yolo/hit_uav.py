"""AID-YOLO on HIT-UAV, with the fast recipe."""

_base_ = [
    "../_base_/models/aid_yolo.py",
    "../_base_/datasets/hit_uav.py",
    "../_base_/schedules/fast.py",
    "../_base_/runtime.py",
]
