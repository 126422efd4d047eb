"""AS-YOLO's Table 3: BatchNorm or LayerNorm."""

_base_ = ["as_yolo_table6.py"]
models = ["as_yolo_cfnext_batchnorm", "as_yolo_cfnext"]
