"""AID-YOLO's box loss on HIT-UAV: the weight of NWD, and its units. It shares runs with aid_yolo_hit_uav_full."""

_base_ = ["aid_yolo_hit_uav_full.py"]
models = [
    "aid_yolo_ciou",
    "aid_yolo_nwd20",
    "aid_yolo_nwd50",
    "aid_yolo",
    "aid_yolo_nwd100",
    "aid_yolo_stride_units",
]
