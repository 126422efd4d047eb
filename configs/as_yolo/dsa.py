"""AS-YOLO as its paper describes it, narrow class branch included."""

_base_ = [
    "../_base_/models/as_yolo.py",
    "../_base_/datasets/dsa.py",
    "../_base_/schedules/paper.py",
    "../_base_/runtime.py",
]
input_channels = 3
model = dict(bbox_head=dict(head_module=dict(variant="paper")))
