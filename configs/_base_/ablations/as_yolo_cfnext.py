"""YOLOv8n with CFNeXt alone: dilation 3 and LayerNorm."""

_base_ = ["../models/yolov8_n.py"]
model = dict(backbone=dict(_delete_=True, type="mmtiny.CFNeXt", input_channels=None))
min_crop_size = 320  # 32 × (3 × dilation + 1): every tap of the last dilated kernel receives a gradient
