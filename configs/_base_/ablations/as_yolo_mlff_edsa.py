"""MLFF and EDSA, which have the size that the paper gives for AS-YOLO."""

_base_ = ["as_yolo_mlff.py"]
model = dict(bbox_head=dict(head_module=dict(type="mmtiny.EDSAHeadModule", variant="paper")))
