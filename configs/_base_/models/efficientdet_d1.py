"""EfficientDet-D1."""

_base_ = ["efficientdet_d0.py"]
model = dict(
    backbone=dict(name="efficientnet_b1"), neck=dict(out_channels=88, depth=4), bbox_head=dict(in_channels=88)
)
