"""AS-YOLO's Table 8: all detectors, class by class."""

_base_ = ["as_yolo_table6.py"]
models = [
    "yolov8_n",
    "faster_rcnn",
    "yolov3",
    "yolov5_n",
    "yolov6_n",
    "mask_rcnn",
    "unet",
    "transunet",
    "as_yolo_paper",
]
