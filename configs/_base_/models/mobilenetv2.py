"""RetinaNet on MobileNetV2."""

_base_ = ["retinanet.py"]
model = dict(backbone=dict(name="mobilenetv2_100"), neck=dict(in_channels=[24, 32, 96, 320]))
