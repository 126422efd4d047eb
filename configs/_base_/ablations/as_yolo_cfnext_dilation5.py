"""CFNeXt alone, with dilation 5."""

_base_ = ["as_yolo_cfnext.py"]
model = dict(backbone=dict(dilation=5))
min_crop_size = 512
