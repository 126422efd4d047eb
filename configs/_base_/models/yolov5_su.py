"""YOLOv5su: YOLOv5s with YOLOv8's anchor-free head."""

_base_ = ["yolov8_s.py"]
model = dict(
    backbone=dict(type="mmyolo.YOLOv5CSPDarknet"),
    neck=dict(type="mmyolo.YOLOv5PAFPN"),
)
