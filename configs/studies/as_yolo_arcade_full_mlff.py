"""MLFF's pooling and upsampling on ARCADE. It shares runs with as_yolo_arcade_full."""

_base_ = ["as_yolo_arcade_full.py"]
models = [
    "as_yolo_mlff",
    "as_yolo_mlff_max",
    "as_yolo_mlff_average",
    "as_yolo_mlff_transposed",
    "as_yolo_mlff_attention",
]
