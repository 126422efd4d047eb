"""AID-YOLO with NWD as 20% of the box loss instead of 80%."""

_base_ = ["../models/aid_yolo.py"]
model = dict(bbox_head=dict(loss_bbox=dict(nwd_share=0.2)))
