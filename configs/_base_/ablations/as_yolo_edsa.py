"""YOLOv8n with EDSA alone, with the paper's narrow class branch."""

_base_ = ["../models/yolov8_n.py"]
model = dict(bbox_head=dict(head_module=dict(type="mmtiny.EDSAHeadModule", variant="paper")))
