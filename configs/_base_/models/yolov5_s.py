"""YOLOv5s with anchors. AID-YOLO's paper measured yolov5_su."""

_base_ = ["mmyolo::yolov5/yolov5_s-v61_syncbn_8xb16-300e_coco.py"]
for key in set(_base_) - {"model"}:  # drop the inherited dataset and schedule
    del _base_[key]
del key
model = dict(
    use_syncbn=False,
    data_preprocessor=dict(_delete_=True, type="mmtiny.PixelPreprocessor"),
    backbone=dict(input_channels=None),
    bbox_head=dict(type="mmtiny.YOLOv5Head", head_module=dict(num_classes=None)),
    test_cfg=dict(score_thr=0.001, nms_pre=10000, max_per_img=1000),
)
