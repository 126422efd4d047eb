"""AID-YOLO on VEDAI 512: the paper's Table 5."""

_base_ = [
    "../_base_/models/aid_yolo.py",
    "../_base_/datasets/vedai512.py",
    "../_base_/schedules/paper.py",
    "../_base_/runtime.py",
]
input_channels = 3
input_size = 512
train_cfg = dict(max_epochs=200)
optim_wrapper = dict(optimizer=dict(lr=0.001, momentum=0.9))
