"""Meituan's YOLOv6s."""

_base_ = ["mmyolo::yolov6/yolov6_s_syncbn_fast_8xb32-400e_coco.py"]
for key in set(_base_) - {"model"}:  # drop the inherited dataset and schedule
    del _base_[key]
del key
preset = "yolox"
model = dict(
    use_syncbn=False,
    data_preprocessor=dict(_delete_=True, type="mmtiny.PixelPreprocessor"),
    backbone=dict(input_channels=None),
    bbox_head=dict(type="mmtiny.YOLOv6Head", head_module=dict(num_classes=None)),
    train_cfg=dict(
        initial_epoch=0,
        initial_assigner=dict(num_classes=None),
        assigner=dict(type="mmtiny.PerImageTaskAlignedAssigner", num_classes=None),
    ),
    test_cfg=dict(score_thr=0.001, nms_pre=10000, max_per_img=1000),
)
