"""GFL on ResNet-50."""

_base_ = ["mmdet::gfl/gfl_r50_fpn_1x_coco.py"]
for key in set(_base_) - {"model"}:  # drop the inherited dataset and schedule
    del _base_[key]
del key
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
    bbox_head=dict(num_classes=None),
    train_cfg=dict(assigner=dict(ignore_iof_thr=0.5)),
    test_cfg=dict(score_thr=0.001, nms_pre=10000, max_per_img=1000),
)
