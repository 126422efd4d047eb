"""Layer fusion and memory format conversion for inference."""

from copy import deepcopy
from itertools import pairwise

import torch
from mmcv.cnn import ConvModule
from mmyolo.models.layers import RepVGGBlock
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval


@torch.no_grad()
def fuse_model(model: nn.Module) -> nn.Module:
    """Return a channels-last copy for inference, with RepConv reparameterized and BatchNorm fused.

    A module can define `fuse_layers` for further fusion, which runs after its `ConvModule`s are fused.
    """
    model = deepcopy(model).eval()
    for block in [module for module in model.modules() if isinstance(module, RepVGGBlock)]:
        block.switch_to_deploy()
    for layer in [module for module in model.modules() if isinstance(module, ConvModule)]:
        if isinstance(layer.norm, nn.BatchNorm2d) and layer.order[:2] == ("conv", "norm"):
            layer.conv = fuse_conv_bn_eval(layer.conv, layer.norm)
            delattr(layer, layer.norm_name)
            layer.with_norm = False
            layer.norm_name = None
    for module in list(model.modules()):
        if hasattr(module, "fuse_layers"):
            module.fuse_layers()  # type: ignore[operator]
    return to_channels_last(model.eval().requires_grad_(False))


def fuse_conv_bn_pairs(model: nn.Module) -> None:
    """Fuse each BatchNorm, in place, into the convolution that precedes it among its parent's children."""
    for parent in list(model.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                # timm's BatchNorm layers include their activation.
                setattr(parent, norm_name, getattr(norm, "act", nn.Identity()))


def to_channels_last(model: nn.Module) -> nn.Module:
    """Convert the weights, in place, to the memory format with the fastest convolution kernels."""
    return model.to(memory_format=torch.channels_last)
