"""AS-YOLO's Table 5: the upsampling."""

_base_ = ["as_yolo_table6.py"]
models = ["as_yolo_mlff", "as_yolo_mlff_transposed", "as_yolo_mlff_attention"]
