"""RetinaNet on ResNet-50."""

_base_ = ["mmdet::_base_/models/retinanet_r50_fpn.py"]
preset = "mmdet"
min_crop_size = 256
model = dict(
    data_preprocessor=dict(_delete_=True, type="mmtiny.PixelPreprocessor"),
    backbone=dict(
        _delete_=True,
        type="mmtiny.TimmBackbone",
        name="resnet50",
        input_channels=None,
        out_indices=(1, 2, 3, 4),
    ),
    bbox_head=dict(
        num_classes=None, anchor_generator=dict(octave_base_scale=2)
    ),  # anchors start at 16 px, not 32
    train_cfg=dict(assigner=dict(ignore_iof_thr=0.5)),
    test_cfg=dict(score_thr=0.001, nms_pre=10000, max_per_img=1000),
)
