"""AID-YOLO with each NWD unit against YOLOv8s on VEDAI 1024: the fast recipe, from scratch."""

models = ["yolov8_s", "aid_yolo_pixel_units", "aid_yolo_stride_units"]
datasets = ["vedai1024"]
seeds = [0, 1]
convention = "ultralytics"
budget = dict(steps=5000)
cfg_options = {
    "batch_size": 64,
    "train_cfg.val_interval": 5000,  # The last weights are evaluated.
    "env_cfg.cudnn_benchmark": False,  # Its timings are unreliable when runs share a GPU.
}
