"""AS-YOLO's Table 9: Table 8's runs by size and speed, so the two can share a --work-dir."""

_base_ = ["as_yolo_table8.py"]
