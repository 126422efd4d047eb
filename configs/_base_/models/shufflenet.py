"""RetinaNet on ShuffleNetV2."""

_base_ = ["retinanet.py"]
model = dict(
    backbone=dict(_delete_=True, type="mmtiny.ShuffleNetBackbone", input_channels=None),
    neck=dict(in_channels=[116, 232, 464], start_level=0),
)
