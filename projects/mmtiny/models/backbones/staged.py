"""The base class of YOLOv8-style backbones, whose subclasses supply the block of each stage."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from mmyolo.models.backbones import BaseBackbone
from mmyolo.models.layers import SPPFBottleneck
from torch import nn

from mmtiny.models.layers.conv import build_conv_bn_act, reset_conv_modules


class StagedBackbone(BaseBackbone):
    """A stem, then stages of a stride-2 convolution and one block. The last stage ends with SPPF.

    Args:
        stem_channels: Output channels of the stem.
        stages: For each stage, the output channels of its convolution and of its block, followed by further
            arguments of `build_block`. SPPF outputs as many channels as the last stride-2 convolution.
        **kwargs: `input_channels`, `out_indices` (1 is stride 4) and other arguments of MMYOLO's `BaseBackbone`.
    """

    def __init__(self, stem_channels: int, stages: Sequence[Sequence[int]], **kwargs: Any) -> None:
        self.stem_channels = stem_channels
        super().__init__(list(stages), **kwargs)

    @abstractmethod
    def build_block(self, in_channels: int, out_channels: int, *settings: int) -> nn.Module: ...

    def build_downsampling(self, stage_idx: int, in_channels: int, out_channels: int) -> nn.Module:
        return build_conv_bn_act(in_channels, out_channels, 3, stride=2)

    def build_stem_layer(self) -> nn.Module:
        return build_conv_bn_act(self.input_channels, self.stem_channels, 3, stride=2)

    def build_stage_layer(self, stage_idx: int, setting: Sequence[int]) -> list[nn.Module]:
        in_channels = self.arch_setting[stage_idx - 1][1] if stage_idx else self.stem_channels
        layers = [self.build_downsampling(stage_idx, in_channels, setting[0]), self.build_block(*setting)]
        if stage_idx == self.num_stages - 1:
            layers.append(SPPFBottleneck(setting[1], setting[0]))
        return layers

    def init_weights(self) -> None:
        if self.init_cfg:
            super().init_weights()
        else:
            reset_conv_modules(self)
