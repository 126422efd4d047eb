"""Computing the pixels of a batch of `WarpPlan`s on the GPU, from images that stay in its memory."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmtiny.data.pipeline.image_cache import ImageCache
from mmtiny.data.pipeline.warp_plan import AxisMapping, ImageWarp
from mmtiny.io.preprocessing import PAD_VALUE
from mmtiny.utils.cuda import copy_to_device

EMPTY_WARP = ImageWarp(0, False, AxisMapping(0, 0, 0, 0, 1), AxisMapping(0, 0, 0, 0, 1))


def build_warp_table(sample_warps: Sequence[Sequence[ImageWarp]]) -> NDArray:
    """Return (B, max warps per sample, 12): the flattened fields of each `ImageWarp`, padded with `EMPTY_WARP`."""
    layer_count = max(1, *map(len, sample_warps))
    rows = []
    for warps in sample_warps:
        padding = [EMPTY_WARP] * (layer_count - len(warps))
        rows.append([(warp.image_index, warp.transpose, *warp.x, *warp.y) for warp in (*warps, *padding)])
    return np.array(rows, np.float64)


class GpuWarper:
    """Stores all training images in one (pixel count, bands) tensor, so that a batch takes a few gathers."""

    def __init__(self, image_cache: ImageCache, device: torch.device, use_compile: bool = False) -> None:
        self._warp = torch.compile(_warp_images, dynamic=False) if use_compile else _warp_images
        pixel_counts = np.prod(image_cache.sizes_wh, axis=1)
        self.image_offsets = pixel_counts.cumsum() - pixel_counts
        band_count = int(image_cache.band_counts.max())
        self.pixels = torch.empty(int(pixel_counts.sum()), band_count, dtype=torch.uint8, device=device)
        for index, image in image_cache.iterate_images(range(len(pixel_counts)), "Copying to the device"):
            offset = self.image_offsets[index]
            self.pixels[offset : offset + pixel_counts[index]] = torch.tensor(image).flatten(0, 1)

    @staticmethod
    def compute_required_bytes(image_cache: ImageCache) -> int:
        return int(np.prod(image_cache.sizes_wh, axis=1).sum() * image_cache.band_counts.max())

    def warp_images(self, warp_table: NDArray, color_matrices: NDArray, size: int) -> Tensor:
        """Return (B, size, size, C) uint8 from the result of `build_warp_table` and (B, C, C) color matrices."""
        layers = []
        for layer in warp_table.swapaxes(0, 1):
            image_offsets = self.image_offsets[layer[:, 0].astype(int)]
            is_transposed = layer[:, 1] > 0
            x_mappings = layer[:, 2:7]
            y_mappings = layer[:, 7:]
            # A source row is as long as the `source_length` of the output axis that runs along it.
            x_strides = np.where(is_transposed, y_mappings[:, 4], 1)
            y_strides = np.where(is_transposed, 1, x_mappings[:, 4])
            x_grid = self._build_axis_grid(x_mappings, x_strides, np.zeros_like(image_offsets), size, 1)
            y_grid = self._build_axis_grid(y_mappings, y_strides, image_offsets, size, 2)
            layers.append([*x_grid, *y_grid])
        device_matrices = copy_to_device(color_matrices.astype(np.float32), self.pixels.device)
        return self._warp(self.pixels, layers, device_matrices)

    def _build_axis_grid(
        self, mappings: NDArray, strides: NDArray, offsets: NDArray, size: int, broadcast_dim: int
    ) -> list[Tensor]:
        """Return the sampling grid of one output axis from (B, 5) `AxisMapping` rows.

        Returns:
            The offsets of the lower and upper neighbors in `pixels`, the interpolation weight, and the mask of
            pixels that the image covers. Each is (B, size), unsqueezed at `broadcast_dim`.
        """
        output_start, output_end, source_start, source_step, source_length = mappings.T[..., None]
        output_indices = np.arange(size)
        coordinates = source_start + source_step * (output_indices - output_start)
        coordinates = coordinates.clip(0, source_length - 1)
        neighbor_offsets = [
            (neighbors * strides[:, None]).astype(np.int64) + offsets[:, None]
            for neighbors in (np.floor(coordinates), np.ceil(coordinates))
        ]
        weights = (coordinates % 1).astype(np.float32)
        coverage_mask = (output_start <= output_indices) & (output_indices < output_end)
        return [
            copy_to_device(array, self.pixels.device).unsqueeze(broadcast_dim)
            for array in (*neighbor_offsets, weights, coverage_mask)
        ]


def _warp_images(pixels: Tensor, layers: list[list[Tensor]], color_matrices: Tensor) -> Tensor:
    """Interpolate each layer bilinearly, composite the layers, and apply the (B, C, C) color matrices.

    A layer is the four tensors of its x axis followed by those of its y axis.
    """
    background: Tensor | int = PAD_VALUE
    for left, right, x_weight, x_mask, top, bottom, y_weight, y_mask in layers:
        upper, lower = (
            pixels[row + left].float().lerp_(pixels[row + right].float(), x_weight[..., None])
            for row in (top, bottom)
        )
        composite = upper.lerp_(lower, y_weight[..., None]).where((x_mask & y_mask)[..., None], background)
        background = composite
    channel_count = color_matrices.shape[1]
    # Elementwise products fuse with the interpolation under torch.compile; a matrix product does not.
    first_term, *other_terms = (
        channel[..., None] * color_matrices[:, None, None, :, index]
        for index, channel in enumerate(composite.expand(-1, -1, -1, channel_count).unbind(-1))
    )
    return sum(other_terms, first_term).round_().clamp_(0, 255).to(torch.uint8)
