"""Two small models on generated scenes: a check that studies work, in under three minutes."""

models = ["speck", "yolov8_n"]
datasets = [dict(name="shapes", generated=dict(train=96, val=16, test=40))]
seeds = [0, 1]
budget = dict(steps=120)
cfg_options = {"crop_size": 64, "train_cfg.val_interval": 40}
