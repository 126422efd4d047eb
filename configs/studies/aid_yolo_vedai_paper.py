"""AID-YOLO with each NWD unit against YOLOv8s on VEDAI 1024: the paper's 300 epochs, with AdamW."""

_base_ = ["aid_yolo_table2.py"]
models = ["yolov8_s", "aid_yolo_pixel_units", "aid_yolo_stride_units"]
seeds = [0]
cfg_options = {
    "preset": "ultralytics_adamw",
    "compile": True,
    "train_dataloader.batch_size": 64,
    "train_cfg.val_interval": 50,
    "env_cfg.cudnn_benchmark": False,  # Its timings are unreliable when runs share a GPU.
}
