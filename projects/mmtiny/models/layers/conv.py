"""Convolution layers in YOLOv8's style, and their initialization."""

from collections.abc import Iterable, Sequence

import torch
from mmcv.cnn import ConvModule
from torch import Tensor, nn

NORM_CFG = {"type": "BN", "momentum": 0.03, "eps": 0.001}
ACT_CFG = {"type": "SiLU", "inplace": True}


def build_conv_bn_act(
    in_channels: int,
    out_channels: int,
    kernel_size: int,
    stride: int = 1,
    groups: int = 1,
    linear: bool = False,
) -> nn.Module:
    """Convolution with "same" padding, BatchNorm and, unless `linear`, SiLU."""
    return ConvModule(
        in_channels,
        out_channels,
        kernel_size,
        stride,
        kernel_size // 2,
        groups=groups,
        norm_cfg=NORM_CFG,
        act_cfg=None if linear else ACT_CFG,
    )


def build_separable_conv(in_channels: int, out_channels: int) -> nn.Module:
    """A depthwise 3×3 and a pointwise convolution, each with BatchNorm and SiLU."""
    return nn.Sequential(
        build_conv_bn_act(in_channels, in_channels, 3, groups=in_channels),
        build_conv_bn_act(in_channels, out_channels, 1),
    )


class ResidualSequential(nn.Sequential):
    """Layers with a skip connection around them."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


@torch.no_grad()
def build_output_conv(in_channels: int, bias: Tensor, std: float = 0.01) -> nn.Module:
    """A 1×1 convolution with the initial `bias`, and normally distributed weights of standard deviation `std`."""
    layer = nn.Conv2d(in_channels, len(bias), 1)
    layer.weight.normal_(std=std)
    layer.get_parameter("bias").copy_(bias)
    return layer


def apply_per_level(layers: Iterable[nn.Module], feature_maps: Sequence[Tensor]) -> list[Tensor]:
    return [layer(feature_map) for layer, feature_map in zip(layers, feature_maps, strict=True)]


def reset_conv_modules(network: nn.Module) -> None:
    """Give every `ConvModule` PyTorch's default initialization, which Ultralytics uses.

    mmcv's Kaiming initialization scales by fan-out: its weights are 2.4 times larger, and more in narrow layers.
    """
    for module in network.modules():
        if isinstance(module, ConvModule):
            module.conv.reset_parameters()
