"""MLFF alone, with max pooling."""

_base_ = ["as_yolo_mlff.py"]
model = dict(neck=dict(pooling="max"))
