"""YOLOX-s."""

_base_ = ["mmyolo::yolox/yolox_s_fast_8xb8-300e_coco.py"]
for key in set(_base_) - {"model"}:  # drop the inherited dataset and schedule
    del _base_[key]
del key
preset = "yolox"
model = dict(
    data_preprocessor=dict(_delete_=True, type="mmtiny.PixelPreprocessor"),
    backbone=dict(type="mmtiny.YOLOXBackbone", input_channels=None),
    bbox_head=dict(type="mmtiny.YOLOXHead", head_module=dict(num_classes=None)),
    test_cfg=dict(score_thr=0.001, nms_pre=10000, max_per_img=1000),
)
