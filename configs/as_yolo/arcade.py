"""AS-YOLO on ARCADE, with the fast recipe."""

_base_ = [
    "../_base_/models/as_yolo.py",
    "../_base_/datasets/arcade.py",
    "../_base_/schedules/fast.py",
    "../_base_/runtime.py",
]
