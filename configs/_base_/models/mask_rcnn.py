"""Mask R-CNN on ResNet-50. It trains on polygons or boxes, and predicts boxes."""

_base_ = ["mmdet::_base_/models/mask-rcnn_r50_fpn.py"]
preset = "mmdet"
min_crop_size = 256
model = dict(
    data_preprocessor=dict(_delete_=True, type="mmtiny.PixelPreprocessor", shapes="masks"),
    backbone=dict(
        _delete_=True,
        type="mmtiny.TimmBackbone",
        name="resnet50",
        input_channels=None,
        out_indices=(1, 2, 3, 4),
    ),
    rpn_head=dict(anchor_generator=dict(scales=[4])),  # anchors start at 16 px, not 32
    roi_head=dict(
        type="mmtiny.BoxPredictingRoIHead", bbox_head=dict(num_classes=None), mask_head=dict(num_classes=None)
    ),
    train_cfg=dict(rpn=dict(assigner=dict(ignore_iof_thr=0.5)), rcnn=dict(assigner=dict(ignore_iof_thr=0.5))),
    test_cfg=dict(rcnn=dict(score_thr=0.001, max_per_img=1000)),
)
