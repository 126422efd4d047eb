"""YOLOv10 (Wang et al., 2024): compact inverted blocks, partial self-attention and NMS-free dual assignment."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.structures import InstanceData
from mmyolo.models.dense_heads import YOLOv8HeadModule
from mmyolo.models.layers import CSPLayerWithTwoConv
from torch import Tensor, nn
from torch.nn import functional

from mmtiny.models.backbones.staged import StagedBackbone
from mmtiny.models.dense_heads.base import DenseHead
from mmtiny.models.dense_heads.dfl_head import DFLHead
from mmtiny.models.layers.conv import ResidualSequential, build_conv_bn_act, build_separable_conv
from mmtiny.models.necks.pafpn import PAFPN
from mmtiny.registry import MODELS

# Per attention head.
VALUE_CHANNELS = 64
KEY_CHANNELS = 32


def _build_decoupled_downsampling(in_channels: int, out_channels: int) -> nn.Module:
    depthwise_conv = build_conv_bn_act(
        out_channels, out_channels, 3, stride=2, groups=out_channels, linear=True
    )
    return nn.Sequential(build_conv_bn_act(in_channels, out_channels, 1), depthwise_conv)


class RepLargeKernelConv(nn.Module):
    """Parallel depthwise 7×7 and 3×3 convolutions, which are reparameterized into one for inference."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branches: Any = nn.ModuleList(
            build_conv_bn_act(channels, channels, kernel_size, groups=channels, linear=True)
            for kernel_size in (7, 3)
        )

    def forward(self, x: Tensor) -> Tensor:
        outputs = [branch(x) for branch in self.branches]
        return functional.silu(sum(outputs[1:], outputs[0]))

    def fuse_layers(self) -> None:
        if len(self.branches) == 2:
            large_conv = self.branches[0].conv
            small_conv = self.branches.pop(1).conv
            large_conv.weight += functional.pad(small_conv.weight, (2, 2, 2, 2))
            large_conv.bias += small_conv.bias


def _build_compact_c2f(in_channels: int, out_channels: int) -> nn.Module:
    block = CSPLayerWithTwoConv(in_channels, out_channels)
    mid_channels = out_channels // 2
    block.blocks[0] = ResidualSequential(
        build_separable_conv(mid_channels, 2 * mid_channels),
        RepLargeKernelConv(2 * mid_channels),
        build_conv_bn_act(2 * mid_channels, mid_channels, 1),
        build_conv_bn_act(mid_channels, mid_channels, 3, groups=mid_channels),
    )
    return block


class SpatialSelfAttention(nn.Module):
    """Self-attention over spatial locations. A depthwise convolution of the values is the positional encoding."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.head_count = channels // VALUE_CHANNELS
        self.project = build_conv_bn_act(
            channels, self.head_count * (2 * KEY_CHANNELS + VALUE_CHANNELS), 1, linear=True
        )
        self.position = build_conv_bn_act(channels, channels, 3, groups=channels, linear=True)
        self.merge = build_conv_bn_act(channels, channels, 1, linear=True)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.project(x).flatten(2).unflatten(1, (self.head_count, -1))
        query, key, value = qkv.split([KEY_CHANNELS, KEY_CHANNELS, VALUE_CHANNELS], 2)
        attended = value @ (key.mT @ query * KEY_CHANNELS**-0.5).softmax(2)
        return self.merge(attended.reshape(x.shape) + self.position(value.reshape(x.shape)))


class PartialSelfAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        mid_channels = channels // 2
        self.split = build_conv_bn_act(channels, channels, 1)
        self.merge = build_conv_bn_act(channels, channels, 1)
        self.transformer = nn.Sequential(
            ResidualSequential(SpatialSelfAttention(mid_channels)),
            ResidualSequential(
                build_conv_bn_act(mid_channels, channels, 1),
                build_conv_bn_act(channels, mid_channels, 1, linear=True),
            ),
        )

    def forward(self, x: Tensor) -> Tensor:
        identity_half, attention_half = self.split(x).chunk(2, 1)
        return self.merge(torch.cat([identity_half, self.transformer(attention_half)], 1))


@MODELS.register_module()
class YOLOv10Backbone(StagedBackbone):
    """`widths` are the channels of the stem and of each stage; `depths` the bottleneck counts of all but the last."""

    def __init__(self, widths: Sequence[int], depths: Sequence[int], **kwargs: Any) -> None:
        super().__init__(widths[0], list(zip(widths[1:], widths[1:], [*depths, 0], strict=True)), **kwargs)

    def build_downsampling(self, stage_idx: int, in_channels: int, out_channels: int) -> nn.Module:
        if stage_idx >= 2:
            return _build_decoupled_downsampling(in_channels, out_channels)
        return super().build_downsampling(stage_idx, in_channels, out_channels)

    def build_block(self, in_channels: int, out_channels: int, *settings: int) -> nn.Module:
        if depth := settings[0]:
            return CSPLayerWithTwoConv(in_channels, out_channels, num_blocks=depth)
        return _build_compact_c2f(in_channels, out_channels)

    def build_stage_layer(self, stage_idx: int, setting: Sequence[int]) -> list[nn.Module]:
        layers = super().build_stage_layer(stage_idx, setting)
        return [*layers, PartialSelfAttention(setting[1])] if stage_idx == self.num_stages - 1 else layers


@MODELS.register_module()
class YOLOv10Neck(PAFPN):
    """YOLOv8's neck, with decoupled downsampling and a compact inverted block at the coarsest level."""

    def build_downsample_layer(self, idx: int) -> nn.Module:
        if idx < len(self.out_channels) - 2:
            return super().build_downsample_layer(idx)
        return _build_decoupled_downsampling(self.out_channels[idx], self.out_channels[idx])

    def build_bottom_up_layer(self, idx: int) -> nn.Module:
        if idx < len(self.out_channels) - 2:
            return super().build_bottom_up_layer(idx)
        return _build_compact_c2f(self.out_channels[idx] + self.in_channels[-1], self.out_channels[-1])


@MODELS.register_module()
class YOLOv10HeadModule(YOLOv8HeadModule):
    """YOLOv8's head layers, with separable convolutions in the class branch."""

    def _init_layers(self) -> None:
        super()._init_layers()
        for branch, in_channels in zip(self.cls_preds, self.in_channels, strict=True):
            hidden_channels = branch[-1].in_channels
            branch[0] = build_separable_conv(in_channels, hidden_channels)
            branch[1] = build_separable_conv(hidden_channels, hidden_channels)


@MODELS.register_module()
class DualAssignmentHead(DenseHead):
    """Two `DFLHead`s: `one_to_many` trains the features, and `one_to_one` (top-1 assignment) runs inference."""

    def __init__(self, train_cfg: dict[str, Any], test_cfg: dict[str, Any], **kwargs: Any) -> None:
        super().__init__()
        self.test_cfg = test_cfg
        one_to_one_train_cfg = {**train_cfg, "assigner": {**train_cfg["assigner"], "topk": 1}}
        self.one_to_many = DFLHead(train_cfg=train_cfg, test_cfg=test_cfg, **kwargs)
        self.one_to_one = DFLHead(train_cfg=one_to_one_train_cfg, test_cfg=test_cfg, **kwargs)

    def forward(self, features: Sequence[Tensor]) -> tuple[tuple[list[Tensor], ...], ...]:
        return self.one_to_many(features), self.one_to_one([feature_map.detach() for feature_map in features])

    def loss_by_feat(
        self,
        one_to_many_outputs: Sequence[Any],
        one_to_one_outputs: Sequence[Any],
        *args: Sequence[InstanceData],
    ) -> dict[str, Tensor]:
        one_to_one_losses = self.one_to_one.loss_by_feat(*one_to_one_outputs, *args)
        losses = self.one_to_many.loss_by_feat(*one_to_many_outputs, *args)
        return losses | {
            f"{name}_one": loss for name, loss in one_to_one_losses.items() if name.startswith("loss")
        }

    def decode_predictions(self, *outputs: Any) -> tuple[Tensor, Tensor]:
        _, one_to_one_outputs = outputs
        return self.one_to_one.decode_predictions(*one_to_one_outputs)

    def predict_dense(self, features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return self.one_to_one.predict_dense(features)
