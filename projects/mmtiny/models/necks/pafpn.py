"""YOLOv8's neck for inputs and outputs with different channel counts."""

from collections.abc import Sequence
from typing import Any

from mmyolo.models.layers import CSPLayerWithTwoConv
from mmyolo.models.necks import YOLOv8PAFPN
from torch import nn

from mmtiny.models.layers.conv import build_conv_bn_act
from mmtiny.registry import MODELS


@MODELS.register_module()
class PAFPN(YOLOv8PAFPN):
    """A top-down and a bottom-up path with one block after each concatenation.

    MMYOLO's neck assumes that each level has equal input and output channels. This one does not.

    Args:
        in_channels: Channels of the backbone's feature maps, finest first.
        out_channels: Channels of the outputs, finest first.
        depth: The number of bottlenecks per block.
    """

    def __init__(
        self, in_channels: Sequence[int], out_channels: Sequence[int], depth: int = 1, **kwargs: Any
    ) -> None:
        self.depth = depth
        super().__init__(list(in_channels), list(out_channels), **kwargs)

    def build_block(self, in_channels: int, out_channels: int) -> nn.Module:
        return CSPLayerWithTwoConv(in_channels, out_channels, num_blocks=self.depth, add_identity=False)

    def get_top_down_channels(self, level: int) -> int:
        """Channels of a level after the top-down path, which passes the coarsest level through unchanged."""
        return self.in_channels[level] if level == len(self.in_channels) - 1 else self.out_channels[level]

    def build_top_down_layer(self, idx: int) -> nn.Module:
        return self.build_block(
            self.get_top_down_channels(idx) + self.in_channels[idx - 1], self.out_channels[idx - 1]
        )

    def build_downsample_layer(self, idx: int) -> nn.Module:
        return build_conv_bn_act(self.out_channels[idx], self.out_channels[idx], 3, stride=2)

    def build_bottom_up_layer(self, idx: int) -> nn.Module:
        return self.build_block(
            self.out_channels[idx] + self.get_top_down_channels(idx + 1), self.out_channels[idx + 1]
        )
