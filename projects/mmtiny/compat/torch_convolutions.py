"""Workarounds for defects in torch's CPU convolution kernels.

With torch 2.14 and channels-last input, the bfloat16 weight gradient of a dilated depthwise convolution is
sometimes corrupt. Large depthwise kernels are no slower in float32.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

MIN_SAFE_CHANNELS = 16


def run_in_float32_on_cpu(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`layer(x)` with CPU autocast disabled. The result has the dtype of `x`."""
    if not (x.is_cpu and torch.is_autocast_enabled("cpu")):
        return layer(x)
    with torch.autocast("cpu", enabled=False):
        return layer(x.float()).to(x.dtype)


class SubsamplingConv2d(nn.Conv2d):
    """A strided 1×1 convolution by slicing. Below `MIN_SAFE_CHANNELS`, torch's backward pass writes out of bounds."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.conv2d(x[..., :: self.stride[0], :: self.stride[1]], self.weight, self.bias)


class SmallMapConv2d(nn.Conv2d):
    """Uses float32 on a CPU if the input is no larger than the padding, where bfloat16 reads uninitialized memory."""

    def forward(self, x: Tensor) -> Tensor:
        if min(x.shape[2:]) > max(map(int, self.padding)):
            return super().forward(x)
        return run_in_float32_on_cpu(super().forward, x)


def guard_convolutions(model: nn.Module, has_small_feature_maps: bool) -> None:
    """Replace the class of each affected `nn.Conv2d`. Parameters and `state_dict` keys are unchanged.

    `has_small_feature_maps` means that the network exceeds stride 32, where a feature map can be 1×1.
    """
    for layer in model.modules():
        if type(layer) is not nn.Conv2d or isinstance(layer.padding, str):
            continue
        if max(*layer.stride, *layer.dilation) == 1:
            continue
        is_pointwise = layer.kernel_size == (1, 1) and layer.padding == (0, 0) and layer.groups == 1
        if is_pointwise and layer.in_channels < MIN_SAFE_CHANNELS:
            layer.__class__ = SubsamplingConv2d
        elif has_small_feature_maps:
            layer.__class__ = SmallMapConv2d
