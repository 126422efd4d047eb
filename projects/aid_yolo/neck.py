"""AID-YOLO's neck: YOLOv8's, with C2FCBAM instead of C2f."""

from collections.abc import Sequence
from typing import Any

from mmyolo.models.layers import CSPLayerWithTwoConv
from mmyolo.models.plugins.cbam import CBAM
from torch import Tensor, nn

from mmtiny.models import PAFPN
from mmtiny.registry import MODELS


class AttentionBottleneck(nn.Module):
    """A bottleneck's convolutions, then two CBAMs, with skip connections around the CBAMs and the entire block."""

    def __init__(self, convolutions: nn.Module, channels: int, reduce_ratio: int) -> None:
        super().__init__()
        self.convolutions = convolutions
        self.attention = nn.Sequential(CBAM(channels, reduce_ratio), CBAM(channels, reduce_ratio))

    def forward(self, x: Tensor) -> Tensor:
        features = self.convolutions(x)
        return x + features + self.attention(features)


class C2FCBAM(CSPLayerWithTwoConv):
    """C2f with one attention bottleneck. The paper omits `reduce_ratio`; 4 matches its parameter counts."""

    def __init__(self, in_channels: int, out_channels: int, reduce_ratio: int = 4) -> None:
        super().__init__(in_channels, out_channels, add_identity=False)
        self.blocks[0] = AttentionBottleneck(self.blocks[0], self.mid_channels, reduce_ratio)


@MODELS.register_module()
class C2FCBAMNeck(PAFPN):
    """`PAFPN` with C2FCBAM blocks. `reduce_ratio` is the channel reduction in CBAM's channel attention."""

    def __init__(
        self, in_channels: Sequence[int], out_channels: Sequence[int], reduce_ratio: int = 4, **kwargs: Any
    ) -> None:
        self.reduce_ratio = reduce_ratio
        super().__init__(in_channels, out_channels, **kwargs)

    def build_block(self, in_channels: int, out_channels: int) -> nn.Module:
        return C2FCBAM(in_channels, out_channels, self.reduce_ratio)
