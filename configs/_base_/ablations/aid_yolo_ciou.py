"""AID-YOLO's second step: RepNCSPELAN4 and C2FCBAM, with plain CIoU."""

_base_ = ["../models/aid_yolo.py"]
model = dict(bbox_head=dict(loss_bbox=dict(type="mmtiny.CIoULoss")))
