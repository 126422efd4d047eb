"""YOLOv8 with ghost convolutions (Han et al., 2020) instead of its convolutions and C2f blocks."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.layers import CSPLayer
from torch import Tensor, nn

from mmtiny.models.backbones.staged import StagedBackbone
from mmtiny.models.layers.conv import ACT_CFG, NORM_CFG, ResidualSequential, build_conv_bn_act
from mmtiny.models.necks.pafpn import PAFPN
from mmtiny.registry import MODELS


class GhostConv(nn.Module):
    """Computes half of the output channels by a convolution, and the rest from those by a depthwise one."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, linear: bool = False
    ) -> None:
        super().__init__()
        mid_channels = out_channels // 2
        self.primary_conv = build_conv_bn_act(in_channels, mid_channels, kernel_size, stride, linear=linear)
        self.ghost = build_conv_bn_act(mid_channels, mid_channels, 5, groups=mid_channels, linear=linear)

    def forward(self, x: Tensor) -> Tensor:
        primary_output = self.primary_conv(x)
        return torch.cat([primary_output, self.ghost(primary_output)], 1)


def _build_ghost_csp(in_channels: int, out_channels: int, depth: int) -> nn.Module:
    block = CSPLayer(in_channels, out_channels, norm_cfg=NORM_CFG, act_cfg=ACT_CFG)
    block.blocks = nn.Sequential(*(_build_ghost_bottleneck(out_channels // 2) for _ in range(depth)))
    return block


def _build_ghost_bottleneck(channels: int) -> nn.Module:
    return ResidualSequential(
        GhostConv(channels, channels // 2, 1), GhostConv(channels // 2, channels, 1, linear=True)
    )


@MODELS.register_module()
class GhostBackbone(StagedBackbone):
    """`widths` are the channels of the stem and of each stage; `depths` are the bottleneck counts per stage."""

    def __init__(self, widths: Sequence[int], depths: Sequence[int], **kwargs: Any) -> None:
        super().__init__(widths[0], list(zip(widths[1:], widths[1:], depths, strict=True)), **kwargs)

    def build_downsampling(self, stage_idx: int, in_channels: int, out_channels: int) -> nn.Module:
        return GhostConv(in_channels, out_channels, 3, stride=2)

    def build_block(self, in_channels: int, out_channels: int, *settings: int) -> nn.Module:
        return _build_ghost_csp(in_channels, out_channels, *settings)


@MODELS.register_module()
class GhostNeck(PAFPN):
    def build_block(self, in_channels: int, out_channels: int) -> nn.Module:
        return _build_ghost_csp(in_channels, out_channels, self.depth)

    def build_downsample_layer(self, idx: int) -> nn.Module:
        return GhostConv(self.out_channels[idx], self.out_channels[idx], 3, stride=2)
