"""EDSA's wide class branch against the paper's and YOLOv8n on ARCADE: a short schedule with AdamW, from scratch."""

models = ["as_yolo_paper", "as_yolo", "yolov8_n"]
baseline = "as_yolo"
datasets = ["arcade"]
seeds = [0]
budget = dict(steps=2400)
cfg_options = {
    "crop_size": 128,  # Below CFNeXt's min_crop_size, but affordable on a CPU.
    "optim_wrapper.optimizer.type": "AdamW",
    "optim_wrapper.optimizer.lr": 0.004,
    "train_cfg.val_interval": 2400,  # The last weights are evaluated.
}
