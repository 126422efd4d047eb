"""CFNeXt alone, with BatchNorm."""

_base_ = ["as_yolo_cfnext.py"]
model = dict(backbone=dict(norm="BN"))
