"""YOLOv3 on Darknet-53."""

_base_ = ["mmdet::yolo/yolov3_d53_8xb8-ms-608-273e_coco.py"]
for key in set(_base_) - {"model"}:  # drop the inherited dataset and schedule
    del _base_[key]
del key
preset = "yolov3"
model = dict(
    data_preprocessor=dict(_delete_=True, type="mmtiny.PixelPreprocessor"),
    backbone=dict(
        _delete_=True,
        type="mmtiny.TimmBackbone",
        name="darknet53",
        input_channels=None,
        out_indices=(3, 4, 5),
    ),
    bbox_head=dict(type="mmtiny.YOLOv3Head", num_classes=None),
    test_cfg=dict(score_thr=0.001, nms_pre=10000, max_per_img=1000),
)
