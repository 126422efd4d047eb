"""AID-YOLO's backbone: YOLOv8's, with RepNCSPELAN4 instead of C2f."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from mmtiny.models.backbones.staged import StagedBackbone
from mmtiny.models.layers.elan import RepNCSPELAN4
from mmtiny.registry import MODELS

# YOLOv8n's stage widths with YOLOv9-C's blocks: the only simple configuration with the paper's parameter counts.
STAGES = ((32, 64, 128, 64), (64, 128, 256, 128), (128, 128, 512, 256), (256, 128, 512, 256))


@MODELS.register_module()
class RepNCSPELANBackbone(StagedBackbone):
    """Outputs 128, 128 and 256 channels at strides 8, 16 and 32. Each of `stages` is (in, out, c3, c4)."""

    def __init__(
        self, stem_channels: int = 16, stages: Sequence[Sequence[int]] = STAGES, **kwargs: Any
    ) -> None:
        super().__init__(stem_channels, stages, **kwargs)

    def build_block(self, in_channels: int, out_channels: int, *settings: int) -> nn.Module:
        return RepNCSPELAN4(in_channels, out_channels, *settings)
