"""AID-YOLO on SODA-A: the paper's Table 7. Prepare the data with `data convert --tile 640`."""

_base_ = [
    "../_base_/models/aid_yolo.py",
    "../_base_/datasets/soda_a.py",
    "../_base_/schedules/paper.py",
    "../_base_/runtime.py",
]
dataset = dict(root="data/soda_a_640")
input_channels = 3
train_dataloader = dict(batch_size=32)  # gradients accumulate to 64 images, as in Ultralytics
train_cfg = dict(max_epochs=100)
