"""RetinaNet with oriented boxes, from MMRotate. It requires the oriented extra."""

_base_ = ["retinanet.py"]
model = dict(
    data_preprocessor=dict(shapes="oriented", box_type="rbox"),
    bbox_head=dict(
        anchor_generator=dict(type="mmrotate.FakeRotatedAnchorGenerator", angle_version="le90"),
        bbox_coder=dict(
            _delete_=True,
            type="mmrotate.DeltaXYWHTRBBoxCoder",
            angle_version="le90",
            edge_swap=True,
            proj_xy=True,
        ),
    ),
    train_cfg=dict(assigner=dict(iou_calculator=dict(type="mmrotate.RBboxOverlaps2D"))),
    test_cfg=dict(nms=dict(type="nms_rotated", iou_threshold=0.1)),
)
