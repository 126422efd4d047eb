"""Computing the pixels of a `WarpPlan` with OpenCV, which is several times faster than torch on a CPU."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from mmtiny.data.pipeline.image_cache import ImageCache
from mmtiny.data.pipeline.warp_plan import AxisMapping, ImageWarp
from mmtiny.io.preprocessing import PAD_VALUE, split_band_groups

WARP_FLAGS = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP


def warp_on_cpu(warps: Sequence[ImageWarp], size_hw: tuple[int, int], image_cache: ImageCache) -> NDArray:
    """Return the (H, W, C) uint8 sample. Each warp computes only the pixels that its image covers."""
    output = np.full((*size_hw, image_cache.preprocess.channels), PAD_VALUE, np.uint8)
    for image_index, transpose, x, y in warps:
        # OpenCV rejects sources over 32,767 px, so it receives only the window that it reads.
        x_slice = _compute_source_slice(x)
        y_slice = _compute_source_slice(y)
        source = image_cache[image_index][(x_slice, y_slice) if transpose else (y_slice, x_slice)]
        matrix_rows = [
            (x.source_step, 0, x.source_start - x_slice.start),
            (0, y.source_step, y.source_start - y_slice.start),
        ]
        inverse_matrix = np.array(matrix_rows[::-1] if transpose else matrix_rows)
        size_wh = (x.output_length, y.output_length)
        band_groups = [
            cv2.warpAffine(bands, inverse_matrix, size_wh, None, WARP_FLAGS, cv2.BORDER_REPLICATE)
            for bands in split_band_groups(source)
        ]
        warped = np.atleast_3d(band_groups[0]) if len(band_groups) == 1 else np.dstack(band_groups)
        output[y.output_start : y.output_end, x.output_start : x.output_end] = warped
    return output


def _compute_source_slice(mapping: AxisMapping) -> slice:
    """Return the source pixels that bilinear interpolation reads along one axis."""
    source_end = mapping.source_start + mapping.source_step * (mapping.output_length - 1)
    low, high = sorted((mapping.source_start, source_end))
    return slice(max(math.floor(low), 0), math.floor(high) + 2)


def apply_color_matrix(pixels: NDArray, color_matrix: NDArray) -> NDArray:
    """Apply a (C, C) matrix to (H, W, C) uint8 pixels. Unless C is 3, it must be a multiple of the identity."""
    if len(color_matrix) == 3:
        return cv2.transform(pixels, color_matrix)
    rows = pixels.reshape(len(pixels), -1)
    return cv2.convertScaleAbs(rows, alpha=color_matrix[0, 0]).reshape(pixels.shape)
