"""AID-YOLO, for aerial images: RepNCSPELAN4, C2FCBAM and the NWD-CIoU loss."""

_base_ = ["yolov8_n.py"]
model = dict(
    backbone=dict(_delete_=True, type="mmtiny.RepNCSPELANBackbone", input_channels=None),
    neck=dict(type="mmtiny.C2FCBAMNeck", in_channels=[128, 128, 256]),
    bbox_head=dict(loss_bbox=dict(type="mmtiny.NWDCIoULoss")),
)
