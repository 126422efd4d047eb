"""MLFF alone, with attention-guided upsampling in the form of CARAFE."""

_base_ = ["as_yolo_mlff.py"]
model = dict(neck=dict(upsampling="attention"))
