"""AS-YOLO against YOLOv8n on ARCADE: the fast recipe's full length. It shares runs with as_yolo_arcade_full."""

_base_ = ["as_yolo_arcade_full.py"]
models = ["yolov8_n", "as_yolo"]
