"""AS-YOLO's neck: YOLOv8's, with multi-level feature fusion (MLFF) in the top-down path."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mmtiny.models import PAFPN
from mmtiny.models.layers.conv import build_conv_bn_act
from mmtiny.registry import MODELS

POOLING_FUNCTIONS: dict[str, list[Callable[[Tensor, int], Tensor]]] = {
    "max": [functional.max_pool2d],
    "average": [functional.avg_pool2d],
}
POOLING_FUNCTIONS["sum"] = POOLING_FUNCTIONS["max"] + POOLING_FUNCTIONS["average"]


class CARAFE(nn.Module):
    """2× upsampling, where each output is an attention-weighted mean of a neighborhood (Wang et al., 2019)."""

    def __init__(self, channels: int, kernel_size: int = 5, hidden_channels: int = 64) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.weights = nn.Sequential(
            nn.Conv2d(channels, hidden_channels, 1),
            nn.Conv2d(hidden_channels, 4 * kernel_size**2, 3, padding=1),
        )

    def forward(self, x: Tensor) -> Tensor:
        weights = self.weights(x).unflatten(1, (-1, 1, 4)).softmax(1)  # (B, taps, 1, 4, H, W)
        height, width = x.shape[2:]
        padded = functional.pad(x, [self.kernel_size // 2] * 4)[:, :, None]
        neighbors = (
            padded[..., top : top + height, left : left + width]
            for top, left in product(range(self.kernel_size), repeat=2)
        )
        terms = [weight * neighbor for weight, neighbor in zip(weights.unbind(1), neighbors, strict=True)]
        return functional.pixel_shuffle(sum(terms[1:], terms[0]).flatten(1, 2), 2)


UPSAMPLER_FACTORIES: dict[str, Callable[[int], nn.Module]] = {
    "nearest": lambda channels: nn.Upsample(scale_factor=2),
    "transposed": lambda channels: nn.ConvTranspose2d(channels, channels, 4, stride=2, padding=1),
    "attention": CARAFE,
}


class MLFF(nn.Module):
    """Resamples a finer and a coarser feature map to the middle one's shape, and concatenates all three."""

    def __init__(
        self,
        fine_channels: int,
        channels: int,
        coarse_channels: int,
        pooling: str = "sum",
        upsampling: str = "nearest",
    ) -> None:
        super().__init__()
        for key, value, choices in (
            ("pooling", pooling, POOLING_FUNCTIONS),
            ("upsampling", upsampling, UPSAMPLER_FACTORIES),
        ):
            if value not in choices:
                raise ValueError(f"{key} is {value!r}; use one of {list(choices)}")
        self.pooling = pooling
        self.fine = build_conv_bn_act(fine_channels, channels, 1)
        self.coarse = build_conv_bn_act(coarse_channels, channels, 1)
        self.upsample = UPSAMPLER_FACTORIES[upsampling](channels)

    def forward(self, fine_map: Tensor, middle_map: Tensor, coarse_map: Tensor) -> Tensor:
        fine_map = self.fine(fine_map)
        pooled_maps = [pool(fine_map, 2) for pool in POOLING_FUNCTIONS[self.pooling]]
        downsampled = sum(pooled_maps[1:], pooled_maps[0])
        return torch.cat([downsampled, middle_map, self.upsample(self.coarse(coarse_map))], 1)


@MODELS.register_module()
class MLFFNeck(PAFPN):
    """Has one more input level than output levels: `in_channels` starts at stride 4, `out_channels` at stride 8.

    Args:
        pooling: Downsampling of the finer level: "max", "average", or their "sum".
        upsampling: Upsampling of the coarser level: "nearest", "transposed" or "attention".
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        out_channels: Sequence[int],
        pooling: str = "sum",
        upsampling: str = "nearest",
        **kwargs: Any,
    ) -> None:
        self.pooling = pooling
        self.upsampling = upsampling
        self.backbone_channels = list(in_channels)
        super().__init__(in_channels[1:], out_channels, **kwargs)

    def build_upsample_layer(self, idx: int) -> nn.Module:
        return MLFF(
            self.backbone_channels[idx - 1],
            self.in_channels[idx - 1],
            self.get_top_down_channels(idx),
            self.pooling,
            self.upsampling,
        )

    def build_top_down_layer(self, idx: int) -> nn.Module:
        return self.build_block(3 * self.in_channels[idx - 1], self.out_channels[idx - 1])

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        top_down_maps = [inputs[-1]]
        for index, (mlff, block) in enumerate(zip(self.upsample_layers, self.top_down_layers, strict=True)):
            top_down_maps.append(block(mlff(inputs[-3 - index], inputs[-2 - index], top_down_maps[-1])))
        outputs = [top_down_maps.pop()]
        for downsample, block in zip(self.downsample_layers, self.bottom_up_layers, strict=True):
            outputs.append(block(torch.cat([downsample(outputs[-1]), top_down_maps.pop()], 1)))
        return tuple(outputs)
