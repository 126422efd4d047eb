"""The papers' baselines: modules that MMDetection and MMYOLO lack, and adapters for their heads."""

from mmtiny.models.baselines import (
    efficientdet,
    ghost,
    mmdet_heads,
    mmyolo_heads,
    rtdetr,
    unet,
    yolov9,
    yolov10,
)

__all__ = ["efficientdet", "ghost", "mmdet_heads", "mmyolo_heads", "rtdetr", "unet", "yolov9", "yolov10"]
