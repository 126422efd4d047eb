"""AID-YOLO's three steps on HIT-UAV: the fast recipe's full 100 epochs, from scratch."""

models = ["yolov8_s", "aid_yolo_elan", "aid_yolo_ciou", "aid_yolo"]
datasets = ["hit_uav"]
seeds = [0, 1, 2]
budget = dict(epochs=100)
cfg_options = {
    "batch_size": 64,
    "train_cfg.val_interval": 100,  # The last weights are scored.
    "env_cfg.cudnn_benchmark": False,  # Runs that share a GPU would spoil its timings.
}
