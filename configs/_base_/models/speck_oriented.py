"""Speck with oriented boxes."""

_base_ = ["speck.py"]
model = dict(data_preprocessor=dict(shapes="oriented"), bbox_head=dict(type="mmtiny.OrientedDFLHead"))
