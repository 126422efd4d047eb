"""AS-YOLO's efficient depthwise separable aggregation (EDSA) head."""

from math import gcd
from typing import Any, Literal

from mmyolo.models.dense_heads import YOLOv8HeadModule
from torch import nn

from mmtiny.models.layers.conv import build_conv_bn_act, build_separable_conv
from mmtiny.registry import MODELS

BOX_STEM_CHANNELS = 128
HIDDEN_CHANNELS = 64


def _build_grouped_conv(in_channels: int, out_channels: int) -> nn.Module:
    return build_conv_bn_act(in_channels, out_channels, 3, groups=gcd(in_channels, out_channels))


@MODELS.register_module()
class EDSAHeadModule(YOLOv8HeadModule):
    """YOLOv8's head layers with grouped or depthwise separable convolutions.

    Args:
        variant: "paper" has grouped convolutions, and `num_classes` channels in the class branch. "wide" has
            depthwise separable convolutions, and 64 channels in the class branch.
    """

    def __init__(self, variant: Literal["paper", "wide"] = "wide", **kwargs: Any) -> None:
        if variant not in ("paper", "wide"):
            raise ValueError(f"variant is {variant!r}; use 'paper' or 'wide'")
        self.variant = variant
        super().__init__(**kwargs)

    def _init_layers(self) -> None:
        is_paper_variant = self.variant == "paper"
        build_conv = _build_grouped_conv if is_paper_variant else build_separable_conv
        stem_kernel_size = 3 if is_paper_variant else 1
        class_channels = self.num_classes if is_paper_variant else HIDDEN_CHANNELS
        self.reg_preds = nn.ModuleList(
            nn.Sequential(
                build_conv_bn_act(in_channels, BOX_STEM_CHANNELS, stem_kernel_size),
                build_conv(BOX_STEM_CHANNELS, HIDDEN_CHANNELS),
                build_conv(HIDDEN_CHANNELS, HIDDEN_CHANNELS),
                nn.Conv2d(HIDDEN_CHANNELS, 4 * self.reg_max, 1),
            )
            for in_channels in self.in_channels
        )
        self.cls_preds = nn.ModuleList(
            nn.Sequential(
                build_conv_bn_act(in_channels, class_channels, 3),
                build_conv(class_channels, class_channels),
                nn.Conv2d(class_channels, self.num_classes, 1),
            )
            for in_channels in self.in_channels
        )
