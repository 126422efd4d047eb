"""MLFF alone, with average pooling."""

_base_ = ["as_yolo_mlff.py"]
model = dict(neck=dict(pooling="average"))
