"""AID-YOLO's Table 4: all detectors on VEDAI 1024."""

_base_ = ["aid_yolo_table2.py"]
models = [
    "yolov8_s",
    "yolov5_su",
    "yolov6_s",
    "yolov8_m",
    "yolov8_l",
    "yolov8_x",
    "yolov9_s",
    "yolov10_s",
    "rtdetr_r50",
    "ssd",
    "retinanet",
    "fcos",
    "yolov8_s_ghost",
    "yolov8_s_p2",
    "yolox_s",
    "aid_yolo",
]
