"""AID-YOLO with NWD measured in strides."""

_base_ = ["../models/aid_yolo.py"]
model = dict(bbox_head=dict(loss_bbox=dict(units="stride")))
