"""Tiled (sliced) inference: covering a large image with overlapping tiles to bound memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from mmtiny.io.preprocessing import SIZE_DIVISOR, compute_scaled_size
from mmtiny.ops.boxes import compute_tile_starts
from mmtiny.structures.image import Window

MAX_TILE_SIZE = 1536
MIN_OVERLAP = 128
MAX_OVERLAP = 768
# Adjacent tiles localize an object slightly differently, so both keep the detections within this distance of
# their boundary, and NMS selects one.
BOUNDARY_MARGIN_PX = 16


@dataclass(frozen=True)
class Tile:
    """One network input of a tiled image.

    Attributes:
        window: The crop, as xyxy in image pixels.
        size_wh: The size that the crop is resized to.
        core: The xyxy region, in image pixels, in which a kept detection is centered. Infinite at image borders.
    """

    window: Window
    size_wh: tuple[int, int]
    core: tuple[float, float, float, float]

    @property
    def inverse_scale_xy(self) -> tuple[float, float]:
        """Image pixels per input pixel."""
        left, top, right, bottom = self.window
        return (right - left) / self.size_wh[0], (bottom - top) / self.size_wh[1]


def round_up_to_stride(length: float) -> int:
    return math.ceil(length / SIZE_DIVISOR) * SIZE_DIVISOR


def compute_tiles(
    size_wh: tuple[int, int],
    scale: float | tuple[float, float],
    max_object_size: int,
    fixed_input_size: int | None = None,
) -> list[Tile]:
    """Return the tiles of an image of `size_wh` that is resized by `scale`, in row-major order.

    Args:
        max_object_size: In input pixels. An object up to this size is contained in the tile whose core contains
            its center.
        fixed_input_size: The size of every tile, for a network that requires it. The overlap is at most half of it.
    """
    max_overlap = fixed_input_size // 2 // SIZE_DIVISOR * SIZE_DIVISOR if fixed_input_size else MAX_OVERLAP
    overlap = round_up_to_stride(min(max(max_object_size + 4 * BOUNDARY_MARGIN_PX, MIN_OVERLAP), max_overlap))
    scaled_width, scaled_height = compute_scaled_size(size_wh, scale)
    columns = list(_split_axis(size_wh[0], scaled_width, overlap, fixed_input_size))
    rows = _split_axis(size_wh[1], scaled_height, overlap, fixed_input_size)
    return [
        Tile((left, top, right, bottom), (width, height), (core_left, core_top, core_right, core_bottom))
        for top, bottom, height, core_top, core_bottom in rows
        for left, right, width, core_left, core_right in columns
    ]


def _split_axis(
    length: int, scaled_length: int, overlap: int, fixed_input_size: int | None
) -> Iterator[tuple[int, int, int, float, float]]:
    """Yield (start, end, input size, core start, core end) of the fewest and smallest tiles that cover an axis.

    Tiles start at multiples of the stride, so their anchor points coincide with those of the whole image.
    """
    tile_count = max(
        math.ceil((scaled_length - overlap) / ((fixed_input_size or MAX_TILE_SIZE) - overlap)), 1
    )
    tile_size = fixed_input_size or round_up_to_stride((scaled_length - overlap) / tile_count) + overlap
    starts = (
        compute_tile_starts(round_up_to_stride(scaled_length), tile_size, overlap) if tile_count > 1 else [0]
    )
    midpoints = [(start + tile_size + next_start) / 2 for start, next_start in pairwise(starts)]
    boundaries = [-math.inf, *midpoints, math.inf]
    inverse_scale = length / scaled_length
    for start, (lower_boundary, upper_boundary) in zip(starts, pairwise(boundaries), strict=True):
        end = min(start + tile_size, scaled_length)
        core_start = (lower_boundary - BOUNDARY_MARGIN_PX) * inverse_scale
        core_end = (upper_boundary + BOUNDARY_MARGIN_PX) * inverse_scale
        yield round(start * inverse_scale), round(end * inverse_scale), end - start, core_start, core_end
