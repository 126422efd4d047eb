"""AS-YOLO's four modules on ARCADE: the fast recipe's full 100 epochs, from scratch."""

_base_ = ["aid_yolo_hit_uav_full.py"]
models = [
    "yolov8_n",
    "as_yolo_cfnext",
    "as_yolo_mlff",
    "as_yolo_edsa",
    "as_yolo_edsa_wide",
    "as_yolo_siou",
    "as_yolo_mlff_edsa",
    "as_yolo_paper",
    "as_yolo",
]
datasets = ["arcade"]
cfg_options = dict(crop_size=320)  # CFNeXt's min_crop_size, so that all models see equal pixel counts
