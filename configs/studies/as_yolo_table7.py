"""AS-YOLO's Table 7: its four modules, alone and together."""

_base_ = ["as_yolo_table6.py"]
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
