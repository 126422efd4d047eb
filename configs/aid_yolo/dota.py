"""AID-YOLO on DOTA-v1.0: the paper's Table 6. Prepare the data with `data convert --tile 1024`."""

_base_ = [
    "../_base_/models/aid_yolo.py",
    "../_base_/datasets/dota.py",
    "../_base_/schedules/paper.py",
    "../_base_/runtime.py",
]
dataset = dict(root="data/dota_1024")
input_channels = 3
input_size = 512
train_dataloader = dict(batch_size=16)  # gradients accumulate to 64 images, as in Ultralytics
train_cfg = dict(max_epochs=100)
