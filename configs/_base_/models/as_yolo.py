"""AS-YOLO, for angiograms: CFNeXt, MLFF, the EDSA head with a wide class branch, and SIoU."""

_base_ = ["yolov8_n.py"]
model = dict(
    backbone=dict(_delete_=True, type="mmtiny.CFNeXt", input_channels=None, out_indices=(1, 2, 3, 4)),
    neck=dict(type="mmtiny.MLFFNeck", in_channels=[32, 64, 128, 256]),
    bbox_head=dict(
        head_module=dict(type="mmtiny.EDSAHeadModule", variant="wide"),
        loss_bbox=dict(type="mmtiny.SIoULoss"),
    ),
)
min_crop_size = 320  # the outermost taps of the last dilated kernel are 9 strides of 32 px from its center
