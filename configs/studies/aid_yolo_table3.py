"""AID-YOLO's Table 3: its three steps."""

_base_ = ["aid_yolo_table2.py"]
models = ["yolov8_s", "aid_yolo_elan", "aid_yolo_ciou", "aid_yolo"]
