"""EDSA alone, with the wide class branch."""

_base_ = ["as_yolo_edsa.py"]
model = dict(bbox_head=dict(head_module=dict(variant="wide")))
