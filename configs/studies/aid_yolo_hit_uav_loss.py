"""NWD-CIoU against CIoU on HIT-UAV: a short schedule, whose runs are those of aid_yolo_hit_uav."""

_base_ = ["aid_yolo_hit_uav.py"]
models = ["aid_yolo_ciou", "aid_yolo"]
