"""CFNeXt's dilation and normalization on ARCADE."""

_base_ = ["as_yolo_arcade_full.py"]
models = [
    "as_yolo_cfnext",
    "as_yolo_cfnext_dilation1",
    "as_yolo_cfnext_dilation5",
    "as_yolo_cfnext_batchnorm",
]
cfg_options = dict(crop_size=512)  # the min_crop_size of dilation 5
