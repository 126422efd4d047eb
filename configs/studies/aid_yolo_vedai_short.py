"""AID-YOLO with each NWD unit against YOLOv8s on VEDAI 1024: a short schedule for a CPU, from scratch."""

models = ["yolov8_s", "aid_yolo_pixel_units", "aid_yolo_stride_units"]
datasets = ["vedai1024"]
seeds = [0]
convention = "ultralytics"
budget = dict(steps=1000)
cfg_options = {"train_cfg.val_interval": 1000}  # The last weights are evaluated.
