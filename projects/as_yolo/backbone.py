"""AS-YOLO's backbone: YOLOv8n's, with CFocalNeXt instead of C2f."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from mmcv.cnn import ConvModule
from torch import Tensor, nn

from mmtiny.compat.torch_convolutions import run_in_float32_on_cpu
from mmtiny.models.backbones.staged import StagedBackbone
from mmtiny.models.layers.conv import NORM_CFG, build_conv_bn_act
from mmtiny.registry import MODELS

NormType = Literal["LN", "BN"]
KERNEL_SIZE = 7
MLP_RATIO = 4


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of a (B, C, H, W) feature map."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _build_depthwise_conv(channels: int, dilation: int, norm: NormType) -> nn.Module:
    conv_options: dict[str, Any] = {
        "padding": KERNEL_SIZE // 2 * dilation,
        "dilation": dilation,
        "groups": channels,
    }
    if norm == "BN":
        return ConvModule(
            channels, channels, KERNEL_SIZE, norm_cfg=NORM_CFG, act_cfg={"type": "GELU"}, **conv_options
        )
    if norm == "LN":
        return nn.Sequential(
            nn.Conv2d(channels, channels, KERNEL_SIZE, **conv_options), ChannelNorm(channels, 1e-6), nn.GELU()
        )
    raise ValueError(f"norm is {norm!r}; use 'LN' or 'BN'")


class FocalNeXt(nn.Module):
    """A plain and a dilated residual depthwise convolution, then a pointwise MLP with layer scale."""

    def __init__(self, channels: int, dilation: int, norm: NormType, layer_scale: float) -> None:
        super().__init__()
        self.local_conv = _build_depthwise_conv(channels, 1, norm)
        self.dilated_conv = _build_depthwise_conv(channels, dilation, norm)
        hidden_channels = MLP_RATIO * channels
        self.mlp = nn.Sequential(
            nn.Conv2d(channels, hidden_channels, 1), nn.GELU(), nn.Conv2d(hidden_channels, channels, 1)
        )
        self.gamma = nn.Parameter(torch.full((channels,), layer_scale))

    def forward(self, x: Tensor) -> Tensor:
        context = x + run_in_float32_on_cpu(self.local_conv, x)
        context = context + run_in_float32_on_cpu(self.dilated_conv, context)
        residual = self.mlp(context)
        return x + self.gamma.to(residual.dtype)[:, None, None] * residual


class CFocalNeXt(nn.Module):
    """Splits the channels, applies a FocalNeXt block to one half, and merges both halves."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        dilation: int = 3,
        norm: NormType = "LN",
        layer_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.split = build_conv_bn_act(in_channels, out_channels, 1)
        self.focal = FocalNeXt(out_channels // 2, dilation, norm, layer_scale)
        self.merge = build_conv_bn_act(out_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        identity_half, focal_half = self.split(x).chunk(2, 1)
        return self.merge(torch.cat([identity_half, self.focal(focal_half)], 1))


@MODELS.register_module()
class CFNeXt(StagedBackbone):
    """Returns the stages in `out_indices`: (2, 3, 4) for a plain neck, (1, 2, 3, 4) for MLFF.

    Args:
        widths: Output channels of the stem, then of each stage.
        dilation: The dilation of each block's second depthwise convolution.
        norm: The normalization after the depthwise convolutions.
        layer_scale: The initial γ. With CFNet's 1e-6, the blocks stay near identity throughout a short schedule.
    """

    def __init__(
        self,
        widths: Sequence[int] = (16, 32, 64, 128, 256),
        dilation: int = 3,
        norm: NormType = "LN",
        layer_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        self.block_options = (dilation, norm, float(layer_scale))
        super().__init__(widths[0], [(width, width) for width in widths[1:]], **kwargs)

    def build_block(self, in_channels: int, out_channels: int, *settings: int) -> nn.Module:
        return CFocalNeXt(in_channels, out_channels, *self.block_options)
