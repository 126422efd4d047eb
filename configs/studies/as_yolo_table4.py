"""AS-YOLO's Table 4: the pooling."""

_base_ = ["as_yolo_table6.py"]
models = ["as_yolo_mlff", "as_yolo_mlff_max", "as_yolo_mlff_average"]
