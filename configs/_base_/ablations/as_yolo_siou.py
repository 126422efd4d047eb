"""YOLOv8n with SIoU alone."""

_base_ = ["../models/yolov8_n.py"]
model = dict(bbox_head=dict(loss_bbox=dict(type="mmtiny.SIoULoss")))
