"""EfficientDet's BiFPN and head (Tan et al., 2020)."""

from collections.abc import Sequence
from typing import Any

import torch
from mmcv.cnn import build_norm_layer
from mmdet.models.dense_heads import AnchorHead
from mmengine.model import bias_init_with_prob
from torch import Tensor, nn
from torch.nn import functional

from mmtiny.models.layers.conv import NORM_CFG, apply_per_level, build_conv_bn_act
from mmtiny.registry import MODELS

LEVEL_COUNT = 5
FUSION_EPS = 1e-4
PRIOR_PROBABILITY = 0.01


def _build_depthwise_conv(channels: int) -> nn.Module:
    return nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False)


def _downsample(feature_map: Tensor) -> Tensor:
    return functional.max_pool2d(feature_map, 3, stride=2, padding=1)


class WeightedFusion(nn.Module):
    """Fast normalized fusion: a learned weighted mean of feature maps, then a separable convolution."""

    def __init__(self, input_count: int, channels: int) -> None:
        super().__init__()
        self.fusion_weights = nn.Parameter(torch.ones(input_count))
        self.fusion_convs = nn.Sequential(
            nn.SiLU(), _build_depthwise_conv(channels), build_conv_bn_act(channels, channels, 1, linear=True)
        )

    def forward(self, *feature_maps: Tensor) -> Tensor:
        weights = self.fusion_weights.relu()
        weights = weights / (weights.sum() + FUSION_EPS)
        weighted_maps = (
            weight * feature_map for weight, feature_map in zip(weights, feature_maps, strict=True)
        )
        return self.fusion_convs(sum(weighted_maps))


class BiFPNLayer(nn.Module):
    """A top-down and a bottom-up path; the second also has skip connections from the layer's inputs."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(WeightedFusion(2, channels) for _ in range(LEVEL_COUNT - 1))
        self.up = nn.ModuleList(
            WeightedFusion(3 if level < LEVEL_COUNT - 1 else 2, channels) for level in range(1, LEVEL_COUNT)
        )

    def forward(self, feature_maps: Sequence[Tensor]) -> list[Tensor]:
        top_down_maps = [feature_maps[-1]]
        for fusion, feature_map in zip(self.down, feature_maps[-2::-1], strict=True):
            top_down_maps.insert(
                0, fusion(feature_map, functional.interpolate(top_down_maps[0], feature_map.shape[2:]))
            )
        outputs = top_down_maps[:1]
        for index, fusion in enumerate(self.up, 1):
            same_level_maps = [feature_maps[index]]
            if index < LEVEL_COUNT - 1:
                same_level_maps.append(top_down_maps[index])
            outputs.append(fusion(*same_level_maps, _downsample(outputs[-1])))
        return outputs


@MODELS.register_module()
class BiFPN(nn.Module):
    """Converts feature maps at strides 8 to 32 into maps of `out_channels` at strides 8 to 128, in `depth` layers."""

    def __init__(self, in_channels: Sequence[int], out_channels: int, depth: int) -> None:
        super().__init__()
        widths = [*in_channels, in_channels[-1]]
        self.lateral_convs = nn.ModuleList(
            build_conv_bn_act(width, out_channels, 1, linear=True) for width in widths
        )
        self.layers = nn.Sequential(*(BiFPNLayer(out_channels) for _ in range(depth)))

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        feature_maps = apply_per_level(self.lateral_convs, [*inputs, inputs[-1]])
        feature_maps[-1] = _downsample(feature_maps[-1])
        feature_maps.append(_downsample(feature_maps[-1]))
        return tuple(self.layers(feature_maps))


class SharedBranch(nn.Module):
    """Separable convolutions that all levels share, each level with its own BatchNorm."""

    def __init__(self, channels: int, out_channels: int, depth: int, bias: float) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(
            nn.Sequential(_build_depthwise_conv(channels), nn.Conv2d(channels, channels, 1, bias=False))
            for _ in range(depth)
        )
        self.norms = nn.ModuleList(
            build_norm_layer(NORM_CFG, channels)[1] for _ in range(LEVEL_COUNT * depth)
        )
        self.depthwise_conv = _build_depthwise_conv(channels)
        self.output = nn.Conv2d(channels, out_channels, 1)
        nn.init.constant_(self.output.get_parameter("bias"), bias)

    def forward(self, x: Tensor, level: int) -> Tensor:
        for index, layer in enumerate(self.hidden):
            x = functional.silu(self.norms[index * LEVEL_COUNT + level](layer(x)))
        return self.output(self.depthwise_conv(x))


@MODELS.register_module()
class EfficientDetHead(AnchorHead):
    """RetinaNet's anchors and losses, with `depth` separable convolutions per branch."""

    def __init__(self, depth: int = 3, **kwargs: Any) -> None:
        self.depth = depth
        super().__init__(init_cfg=None, **kwargs)

    def _init_layers(self) -> None:
        class_bias = bias_init_with_prob(PRIOR_PROBABILITY)
        self.classes = SharedBranch(
            self.in_channels, self.num_base_priors * self.num_classes, self.depth, class_bias
        )
        self.boxes = SharedBranch(self.in_channels, self.num_base_priors * 4, self.depth, 0)

    def forward(self, feature_maps: Sequence[Tensor]) -> tuple[list[Tensor], ...]:
        class_maps = [self.classes(x, level) for level, x in enumerate(feature_maps)]
        box_maps = [self.boxes(x, level) for level, x in enumerate(feature_maps)]
        return class_maps, box_maps
