"""MLFF alone, upsampling by a transposed convolution."""

_base_ = ["as_yolo_mlff.py"]
model = dict(neck=dict(upsampling="transposed"))
