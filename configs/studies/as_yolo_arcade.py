"""AS-YOLO against YOLOv8n on ARCADE: a short schedule, from scratch."""

_base_ = ["aid_yolo_hit_uav.py"]
models = ["yolov8_n", "as_yolo"]
datasets = ["arcade"]
cfg_options = dict(crop_size=320)  # CFNeXt's min_crop_size, so that both models see equal pixel counts
