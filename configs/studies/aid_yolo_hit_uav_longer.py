"""AID-YOLO against YOLOv8s on HIT-UAV: one seed at three times the steps, which is still a short schedule."""

_base_ = ["aid_yolo_hit_uav.py"]
models = ["yolov8_s", "aid_yolo"]
seeds = [0]
budget = dict(steps=3600)
cfg_options = {"train_cfg.val_interval": 3600}
