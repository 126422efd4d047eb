"""Speck, mmtiny's own detector. It uses only plain convolutions and ReLU, which every runtime optimizes well.

`levels` are the strides of the detection levels: consecutive values from 4, 8, 16 and 32. Layers are keyed by
stride, so that weights transfer between models with different levels.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from mmcv.cnn import ConvModule
from mmengine.model import BaseModule
from torch import Tensor, nn
from torch.nn import functional

from mmtiny.models.layers.conv import build_output_conv
from mmtiny.registry import MODELS

STRIDES = (2, 4, 8, 16, 32)
NORM_CFG = {"type": "BN", "momentum": 0.03}
# In strides. Dense near 0 for small boxes; the negative bins allow an anchor point outside its box.
BINS = (-1, -0.5, 0, 0.25, 0.5, 0.75, 1, 1.33, 1.67, 2, 2.5, 3.2, 4.5, 6.5, 10, 16)
PRIOR_PROBABILITY = 0.005


def _build_conv(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, relu: bool = True
) -> nn.Module:
    act_cfg = {"type": "ReLU"} if relu else None
    return ConvModule(
        in_channels, out_channels, kernel_size, stride, kernel_size // 2, norm_cfg=NORM_CFG, act_cfg=act_cfg
    )


class ResidualBlock(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__(_build_conv(channels, channels), _build_conv(channels, channels, relu=False))

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features).add_(features).relu_()


@MODELS.register_module()
class SpeckBackbone(BaseModule):
    """Stages of a stride-2 convolution and residual blocks, up to the coarsest of `levels`.

    Args:
        widths: Channels at the strides 2, 4, 8, 16 and 32.
        blocks: The number of residual blocks at the same strides.
    """

    def __init__(
        self, input_channels: int, widths: Sequence[int], blocks: Sequence[int], levels: Sequence[int]
    ) -> None:
        super().__init__()
        self.levels = list(levels)
        self.stages = nn.ModuleDict()
        channel_pairs = pairwise([input_channels, *widths])
        for stride, (in_channels, out_channels), block_count in zip(
            STRIDES, channel_pairs, blocks, strict=True
        ):
            if stride <= max(levels):
                self.stages[f"stride{stride}"] = nn.Sequential(
                    _build_conv(in_channels, out_channels, stride=2),
                    *(ResidualBlock(out_channels) for _ in range(block_count)),
                )

    def forward(self, images: Tensor) -> list[Tensor]:
        feature_maps = [images]
        for stage in self.stages.values():
            feature_maps.append(stage(feature_maps[-1]))
        return feature_maps[-len(self.levels) :]


@MODELS.register_module()
class SpeckNeck(BaseModule):
    """A top-down path: each level adds the upsampled coarser level, then applies `depth` convolutions."""

    def __init__(self, widths: Sequence[int], levels: Sequence[int], depth: int = 1) -> None:
        super().__init__()
        channels_by_stride = dict(zip(STRIDES, widths, strict=True))
        self.lateral_convs = nn.ModuleDict()
        self.fusion_convs = nn.ModuleDict()
        for fine_stride, coarse_stride in reversed(list(pairwise(levels))):
            key = f"stride{fine_stride}"
            channels = channels_by_stride[fine_stride]
            self.lateral_convs[key] = _build_conv(channels_by_stride[coarse_stride], channels, 1, relu=False)
            self.fusion_convs[key] = nn.Sequential(*(_build_conv(channels, channels) for _ in range(depth)))

    def forward(self, feature_maps: Sequence[Tensor]) -> list[Tensor]:
        outputs = [feature_maps[-1]]
        for fine_map, lateral_conv, fusion_conv in zip(
            feature_maps[-2::-1], self.lateral_convs.values(), self.fusion_convs.values(), strict=True
        ):
            fused_map = fine_map + functional.interpolate(lateral_conv(outputs[-1]), scale_factor=2)
            outputs.append(fusion_conv(fused_map))
        return outputs[::-1]


@MODELS.register_module()
class SpeckHeadModule(BaseModule):
    """`DFLHead`'s layers: a 1×1 class and a 1×1 box convolution per level. Initial boxes are two strides wide."""

    def __init__(
        self, num_classes: int, widths: Sequence[int], levels: Sequence[int], bins: Sequence[float] = BINS
    ) -> None:
        super().__init__()
        self.featmap_strides = list(levels)
        self.bins = list(bins)
        channels_by_stride = dict(zip(STRIDES, widths, strict=True))
        self.in_channels = [channels_by_stride[stride] for stride in levels]
        class_bias = torch.full((num_classes,), math.log(PRIOR_PROBABILITY))
        box_bias = -1.5 * (torch.tensor(bins) - 1).abs().clamp(max=4).repeat(4)
        self.classes = self._build_output_convs(class_bias)
        self.boxes = self._build_output_convs(box_bias)
        self.cls_preds = list(self.classes.values())
        self.reg_preds = list(self.boxes.values())

    def _build_output_convs(self, bias: Tensor) -> nn.ModuleDict:
        levels = zip(self.featmap_strides, self.in_channels, strict=True)
        return nn.ModuleDict(
            {f"stride{stride}": build_output_conv(channels, bias) for stride, channels in levels}
        )
