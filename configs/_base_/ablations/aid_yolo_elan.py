"""AID-YOLO's first step: RepNCSPELAN4 alone."""

_base_ = ["aid_yolo_ciou.py"]
model = dict(neck=dict(type="mmtiny.PAFPN"))
