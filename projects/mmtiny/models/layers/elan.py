"""The ELAN blocks of YOLOv9 (Wang et al., 2024), which AID-YOLO also uses."""

import torch
from mmyolo.models.layers import RepVGGBlock
from torch import Tensor, nn

from mmtiny.models.layers.conv import ACT_CFG, build_conv_bn_act


def build_rep_conv(channels: int) -> nn.Module:
    """Parallel 3×3 and 1×1 convolutions, which are reparameterized into one for inference."""
    return RepVGGBlock(channels, channels, act_cfg=ACT_CFG, use_bn_first=False)


class RepNCSP(nn.Module):
    """A cross stage partial block with `unit_count` residual RepConv bottlenecks."""

    def __init__(self, in_channels: int, out_channels: int, unit_count: int) -> None:
        super().__init__()
        mid_channels = out_channels // 2
        self.main = build_conv_bn_act(in_channels, mid_channels, 1)
        self.bypass = build_conv_bn_act(in_channels, mid_channels, 1)
        self.unit = nn.ModuleList()  # Two layers per bottleneck.
        for _ in range(unit_count):
            self.unit.append(build_rep_conv(mid_channels))
            self.unit.append(build_conv_bn_act(mid_channels, mid_channels, 3))
        self.merge = build_conv_bn_act(2 * mid_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        features = self.main(x)
        for index in range(0, len(self.unit), 2):
            features = features + self.unit[index + 1](self.unit[index](features))
        return self.merge(torch.cat([features, self.bypass(x)], 1))


class RepNCSPELAN4(nn.Module):
    """Concatenates a 1×1 convolution's output with those of two sequential branches: AID-YOLO's Eq. 1.

    `split_channels` and `branch_channels` are the papers' c3 and c4. With `unit_count=0`, each branch is a single
    convolution.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        split_channels: int,
        branch_channels: int,
        unit_count: int = 1,
    ) -> None:
        super().__init__()
        self.split = build_conv_bn_act(in_channels, split_channels, 1)
        self.first = _build_branch(split_channels // 2, branch_channels, unit_count)
        self.second = _build_branch(branch_channels, branch_channels, unit_count)
        self.merge = build_conv_bn_act(split_channels + 2 * branch_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        split_output = self.split(x)
        branch_input = split_output.chunk(2, 1)[1]
        # Otherwise each of the two convolutions that read this slice would make its own contiguous copy.
        first_output = self.first(branch_input.contiguous(memory_format=torch.channels_last))
        return self.merge(torch.cat([split_output, first_output, self.second(first_output)], 1))


def _build_branch(in_channels: int, out_channels: int, unit_count: int) -> nn.Module:
    if not unit_count:
        return build_conv_bn_act(in_channels, out_channels, 3)
    return nn.Sequential(
        RepNCSP(in_channels, out_channels, unit_count), build_conv_bn_act(out_channels, out_channels, 3)
    )
