"""YOLOv9s (Wang et al., 2024) as AID-YOLO's paper measured it: without the auxiliary branch."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from mmtiny.models.backbones.staged import StagedBackbone
from mmtiny.models.layers.conv import build_conv_bn_act
from mmtiny.models.layers.elan import RepNCSPELAN4
from mmtiny.models.necks.pafpn import PAFPN
from mmtiny.registry import MODELS


def _build_avg_pool_downsampling(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(nn.AvgPool2d(2, stride=1), build_conv_bn_act(in_channels, out_channels, 3, stride=2))


def _build_elan(in_channels: int, out_channels: int, unit_count: int) -> nn.Module:
    return RepNCSPELAN4(in_channels, out_channels, out_channels, out_channels // 2, unit_count)


@MODELS.register_module()
class YOLOv9Backbone(StagedBackbone):
    """`widths` are the channels of the stem and of each stage; `units` is the bottleneck count of each RepNCSP.

    YOLOv9's SPPELAN with half as many hidden channels is equivalent to SPPF.
    """

    def __init__(self, widths: Sequence[int], units: int = 3, **kwargs: Any) -> None:
        stages = [(width, width, units if stage else 0) for stage, width in enumerate(widths[1:])]
        super().__init__(widths[0], stages, **kwargs)

    def build_downsampling(self, stage_idx: int, in_channels: int, out_channels: int) -> nn.Module:
        if stage_idx:
            return _build_avg_pool_downsampling(in_channels, out_channels)
        return super().build_downsampling(stage_idx, in_channels, out_channels)

    def build_block(self, in_channels: int, out_channels: int, *settings: int) -> nn.Module:
        return _build_elan(in_channels, out_channels, *settings)


@MODELS.register_module()
class YOLOv9Neck(PAFPN):
    def build_block(self, in_channels: int, out_channels: int) -> nn.Module:
        return _build_elan(in_channels, out_channels, self.depth)

    def build_downsample_layer(self, idx: int) -> nn.Module:
        return _build_avg_pool_downsampling(self.out_channels[idx], self.out_channels[idx + 1] // 2)

    def build_bottom_up_layer(self, idx: int) -> nn.Module:
        width = self.out_channels[idx + 1]
        return self.build_block(width // 2 + self.get_top_down_channels(idx + 1), width)
