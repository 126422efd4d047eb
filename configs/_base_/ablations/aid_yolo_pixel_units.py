"""AID-YOLO with NWD measured in pixels."""

_base_ = ["../models/aid_yolo.py"]
model = dict(bbox_head=dict(loss_bbox=dict(units="pixels")))
