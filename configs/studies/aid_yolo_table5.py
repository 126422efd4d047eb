"""AID-YOLO's Table 5: VEDAI 512.

Only AID-YOLO's rate is stated, so the others keep their presets.
"""

_base_ = ["aid_yolo_table2.py"]
models = [
    "retinanet",
    "ssd",
    "efficientdet_d0",
    "efficientdet_d1",
    "faster_rcnn_vgg16",
    dict(
        model="aid_yolo",
        cfg_options={"optim_wrapper.optimizer.lr": 0.001, "optim_wrapper.optimizer.momentum": 0.9},
    ),
]
datasets = ["vedai512"]
budget = dict(epochs=200)
cfg_options = dict(input_size=512)
