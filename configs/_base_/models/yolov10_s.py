"""YOLOv10s: dual assignment, and no NMS."""

_base_ = ["yolov8_s.py"]
model = dict(
    backbone=dict(
        _delete_=True,
        type="mmtiny.YOLOv10Backbone",
        input_channels=None,
        widths=[32, 64, 128, 256, 512],
        depths=[1, 2, 2],
    ),
    neck=dict(type="mmtiny.YOLOv10Neck"),
    bbox_head=dict(type="mmtiny.DualAssignmentHead", head_module=dict(type="mmtiny.YOLOv10HeadModule")),
    test_cfg=dict(nms=None),
)
