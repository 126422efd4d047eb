"""Conversion of high-bit-depth pixels to the uint8 input of the networks."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

MAX_SAMPLED_PIXELS = 1_000_000
ROBUST_PERCENTILES = (0.1, 99.9)
# Values further than this multiple of the percentile range outside it are clipped.
OUTLIER_MARGIN_FACTOR = 2
ROWS_PER_CHUNK = 512
COLOR_BAND_COUNT = 3
# A constant border covers this fraction of the perimeter,
MIN_BORDER_FRACTION = 0.1
# and its value lies outside the range of the content by this fraction of that range.
MIN_BORDER_GAP = 0.1
# With less content, the constant is the background of a few objects, and the dimmest must stay visible.
MIN_CONTENT_FRACTION = 0.02
MIN_CONTENT_LEVELS = 16
# Resampling blends this many pixels of content with the border.
BORDER_BLEND_PIXELS = 2


class IntensityRange(NamedTuple):
    """Each field has shape (1,), or (bands,) for more than three bands.

    `low` and `high` become 0 and 255. `border_value` marks untagged no-data pixels, and is NaN without any.
    """

    low: NDArray
    high: NDArray
    border_value: NDArray


def mask_pixels(pixels: NDArray, invalid_mask: NDArray | None) -> NDArray:
    """(H, W, bands) `pixels`, masked where the (H, W) or (H, W, bands) `invalid_mask` is set; uint8 becomes 0."""
    if invalid_mask is None or not invalid_mask.any():
        return pixels
    invalid_mask = np.broadcast_to(np.atleast_3d(invalid_mask), pixels.shape)
    if pixels.dtype == np.uint8:
        return np.where(invalid_mask, np.uint8(0), pixels)
    return np.ma.masked_array(pixels, invalid_mask.copy())


def invert_pixels(pixels: NDArray, bit_depth: int | None) -> NDArray:
    """Reverse the order of the values within their type, or within `bit_depth` if it is unsigned."""
    if pixels.dtype.kind == "f":
        return -pixels
    return 2**bit_depth - 1 - pixels if bit_depth and pixels.dtype.kind == "u" else ~pixels


def to_uint8(pixels: NDArray, value_range: ArrayLike | IntensityRange | None) -> NDArray:
    """(H, W, bands) uint8. uint8 input is unchanged; masked, non-finite and border pixels become 0.

    Args:
        value_range: The values that become 0 and 255, as a pair or an `IntensityRange`. None computes it.
    """
    if pixels.dtype == np.uint8:
        return pixels
    pixels = _mask_non_finite(pixels)
    if value_range is None:
        value_range = compute_intensity_range([pixels], pixels.shape)
    elif not isinstance(value_range, IntensityRange):
        low, high = np.reshape(value_range, (-1, 2)).T
        value_range = IntensityRange(low, high, np.array([np.nan]))
    low, high, border_value = value_range
    has_border = not np.isnan(border_value).all()
    gain = 255 / np.where(high > low, high - low, 1)
    result = np.empty(pixels.shape, np.uint8)
    for top in range(0, len(pixels), ROWS_PER_CHUNK):
        rows = pixels[top : top + ROWS_PER_CHUNK]
        levels = np.subtract(np.ma.getdata(rows), low, dtype=np.float64)
        levels *= gain
        if np.ma.is_masked(rows):
            levels[np.ma.getmask(rows)] = 0
        if has_border:
            levels[np.ma.getdata(rows) == border_value] = 0
        result[top : top + ROWS_PER_CHUNK] = np.rint(levels.clip(0, 255, out=levels), out=levels)
    return result


def compute_intensity_range(
    strips: Iterable[NDArray], shape: tuple[int, ...], detect_border: bool = True
) -> IntensityRange:
    """The range of the valid pixels of an (H, W, bands) image, given as strips from top to bottom.

    It extends from minimum to maximum, unless those are so extreme that the image would lose its contrast.
    Percentiles alone would clip small objects, which are often the outliers.
    """
    group_count = shape[2] if shape[2] > COLOR_BAND_COUNT else 1
    step = int(np.sqrt(math.prod(shape) / group_count / MAX_SAMPLED_PIXELS)) + 1
    samples: list[list[NDArray]] = [[] for _ in range(group_count)]
    extremes: list[list[float]] = [[] for _ in range(group_count)]
    top = 0
    for strip in strips:
        for index, group in enumerate(np.split(_mask_non_finite(strip), group_count, axis=2)):
            samples[index].append(group[-top % step :: step, ::step].copy())
            extremes[index] += _find_extremes(group, detect_border)
        top += len(strip)
    ranges = [
        _compute_range(np.ma.concatenate(strip_samples), values, detect_border)
        for strip_samples, values in zip(samples, extremes, strict=True)
    ]
    return IntensityRange(*np.array(ranges, np.float64).T)


def find_border_value(pixels: NDArray) -> float | None:
    """The value of a constant no-data border around (H, W, ...) `pixels`, which may be masked, or None."""
    edges = (pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1])
    values, counts = np.unique(np.concatenate([np.ma.compressed(edge) for edge in edges]), return_counts=True)
    if counts.max(initial=0) < MIN_BORDER_FRACTION * sum(edge.size for edge in edges):
        return None
    border_value = values[counts.argmax()]
    content = _select_content(pixels, border_value)
    if content.size < MIN_CONTENT_FRACTION * pixels.size or len(np.unique(content)) < MIN_CONTENT_LEVELS:
        return None
    low, high = np.percentile(content.astype(np.float64), ROBUST_PERCENTILES)
    gap = max(low - float(border_value), float(border_value) - high)
    return float(border_value) if gap > MIN_BORDER_GAP * (high - low) else None


def _select_content(pixels: NDArray, border_value: float) -> NDArray:
    """The valid values, flattened, that are not within `BORDER_BLEND_PIXELS` of a border pixel."""
    border_mask = np.ma.getdata(pixels) == border_value
    for _ in range(BORDER_BLEND_PIXELS):
        for view in (border_mask, border_mask.swapaxes(0, 1)):
            view[1:] |= view[:-1]
            view[:-1] |= view[1:]
    return np.ma.compressed(pixels[~border_mask])


def _find_extremes(pixels: NDArray, include_second: bool) -> list[float]:
    """The minimum and maximum; with `include_second`, also the next value where one of them may be a border."""
    if (minimum := pixels.min()) is np.ma.masked:
        return []
    extremes = [float(minimum), float(pixels.max())]
    if include_second and extremes[0] < extremes[1]:
        values = np.ma.compressed(pixels)
        extremes.append(float(values.min(where=values != extremes[0], initial=values.max())))
        extremes.append(float(values.max(where=values != extremes[1], initial=minimum)))
    return extremes


def _mask_non_finite(pixels: NDArray) -> NDArray:
    return np.ma.masked_invalid(pixels, copy=False) if pixels.dtype.kind == "f" else pixels


def _compute_range(sample: NDArray, extremes: list[float], detect_border: bool) -> tuple[float, float, float]:
    """Low, high and border value, from an (H, W, bands) subsample and the extremes of all pixels."""
    border_value = find_border_value(sample) if detect_border else None
    if border_value is None:
        values = np.ma.compressed(sample)
        border_value = np.nan
    else:
        values = _select_content(sample, border_value)
        extremes = [value for value in extremes if value != border_value]
    if not values.size:
        return min(extremes, default=0.0), max(extremes, default=1.0), border_value
    low, high = np.percentile(values, ROBUST_PERCENTILES)
    margin = OUTLIER_MARGIN_FACTOR * (high - low) or np.inf
    minimum, maximum = min(extremes), max(extremes)
    # Outliers on the side of the border value are pixels that resampling blended with it.
    if border_value < minimum < low - margin:
        minimum = float(values.min())
    if border_value > maximum > high + margin:
        maximum = float(values.max())
    return max(minimum, low - margin), min(maximum, high + margin), border_value
