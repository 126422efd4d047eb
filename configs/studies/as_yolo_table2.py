"""AS-YOLO's Table 2: the dilation."""

_base_ = ["as_yolo_table6.py"]
models = ["as_yolo_cfnext", "as_yolo_cfnext_dilation1", "as_yolo_cfnext_dilation5"]
