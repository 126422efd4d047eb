"""SSD on VGG16 with BatchNorm, with SSD300's anchors."""

_base_ = ["mmdet::_base_/models/ssd300.py"]
for key in set(_base_) - {"model"}:  # drop the inherited dataset and schedule
    del _base_[key]
del key
preset = "mmdet"
min_crop_size = 320
model = dict(
    data_preprocessor=dict(_delete_=True, type="mmtiny.PixelPreprocessor"),
    backbone=dict(_delete_=True, type="mmtiny.SSDBackbone", name="vgg16_bn", input_channels=None),
    # Padded, so that the last two levels accept any input size.
    neck=dict(level_strides=(2, 2, 2, 2), level_paddings=(1, 1, 1, 1)),
    bbox_head=dict(
        type="mmtiny.SSDHead",
        num_classes=None,
        anchor_generator=dict(
            strides=[8, 16, 32, 64, 128, 256],
            min_sizes=[21, 45, 99, 153, 207, 261],
            max_sizes=[45, 99, 153, 207, 261, 315],
        ),
    ),
    train_cfg=dict(assigner=dict(ignore_iof_thr=0.5)),
    test_cfg=dict(score_thr=0.001, nms_pre=10000, max_per_img=1000),
)
