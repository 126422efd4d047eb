"""FCOS on ResNet-50, with center sampling and GIoU."""

_base_ = ["mmdet::fcos/fcos_r50-caffe_fpn_gn-head-center-normbbox-centeronreg-giou_1x_coco.py"]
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
    bbox_head=dict(type="mmtiny.FCOSHead", num_classes=None),
    test_cfg=dict(score_thr=0.001, nms_pre=10000, max_per_img=1000),
)
