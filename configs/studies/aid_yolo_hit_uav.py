"""AID-YOLO, with and without NWD, against YOLOv8s on HIT-UAV: a short schedule, from scratch."""

models = ["yolov8_s", "aid_yolo_ciou", "aid_yolo"]
datasets = ["hit_uav"]
seeds = [0, 1, 2]
budget = dict(steps=1200)
# The last weights are scored, so earlier validations would only cost time.
cfg_options = {"train_cfg.val_interval": 1200}
