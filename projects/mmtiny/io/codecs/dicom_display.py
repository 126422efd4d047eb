"""The DICOM grayscale pipeline: padding, modality LUT, VOI LUT or window, and polarity (PS3.3 C.11)."""

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom.pixels import apply_windowing

from mmtiny.io.intensity import ROBUST_PERCENTILES, find_border_value, invert_pixels, to_uint8

# In these, a modality LUT undoes the logarithm for measurements, and is not a display step.
PROJECTION_MODALITIES = ("XA", "RF")
# Outside every window.
SATURATING_VALUE = 10**9
WINDOW_SAMPLE_SIZE = 64
MAX_SATURATED_FRACTION = 0.9
# A CT window is in Hounsfield units, and correctly saturates most of a slice that is mainly air.
MAX_SATURATED_FRACTION_CT = 0.995
MIN_OUTPUT_LEVELS = 20
# A range of stored values below this is noise, which a window may flatten.
MIN_STORED_LEVELS = 64


def is_inverted(tags: pydicom.Dataset) -> bool:
    """Whether higher stored values are displayed darker."""
    return _has_inverse_presentation(tags) != (float(tags.get("RescaleSlope") or 1) < 0)


def normalize_polarity(stored: NDArray, tags: pydicom.Dataset) -> NDArray:
    """`stored` with higher values brighter."""
    return invert_pixels(stored, tags.get("BitsStored")) if is_inverted(tags) else stored


def compute_padding_mask(stored: NDArray, tags: pydicom.Dataset) -> NDArray | None:
    """True from PixelPaddingValue to PixelPaddingRangeLimit; None if the image declares no padding."""
    prefix = {"float32": "Float", "float64": "DoubleFloat"}.get(stored.dtype.name, "")
    value = tags.get(f"{prefix}PixelPaddingValue")
    if not isinstance(value, int | float):
        return None
    limit = tags.get(f"{prefix}PixelPaddingRangeLimit")
    limits = np.array([value, limit if isinstance(limit, int | float) else value])
    if stored.itemsize == 2:  # Writers confuse the VRs US and SS.
        limits = limits.astype(stored.dtype)
    return (stored >= limits.min()) & (stored <= limits.max())


def build_window_table(tags: pydicom.Dataset, window: tuple[float, float] | None) -> NDArray | None:
    """The uint8 output for each 8-bit or 16-bit stored value; negative values index it from the end.

    Args:
        window: Center and width. None takes the VOI LUT or first window of `tags`, and returns None without one.
    """
    voi_lut = None if window else next(iter(tags.get("VOILUTSequence") or []), None)
    window_tags = _build_window_tags(tags, window)
    if voi_lut is None and window_tags is None:
        return None
    byte_count = tags.BitsAllocated // 8
    unsigned = np.arange(256**byte_count, dtype=f"u{byte_count}")
    stored = unsigned.view(f"{'ui'[tags.PixelRepresentation]}{byte_count}").astype(np.int64)
    # The two extra inputs give the limits of the output range.
    values = np.concatenate([[-SATURATING_VALUE, SATURATING_VALUE], _apply_modality_transform(stored, tags)])
    if voi_lut is not None:
        output = _apply_lut(values, voi_lut)
    else:
        assert window_tags is not None
        with np.errstate(over="ignore"):
            output = apply_windowing(values, window_tags)
    output = output.astype(np.float64) * (-1 if _has_inverse_presentation(tags) else 1)
    return to_uint8(output[None, 2:, None], (output.min(), output.max())).ravel()


def is_window_stale(
    table: NDArray, stored: NDArray, padding_mask: NDArray | None, modality: str | None
) -> bool:
    """Whether `table` saturates or flattens the (H, W) frame `stored`, as after a change of bit depth."""
    step = max(min(stored.shape) // WINDOW_SAMPLE_SIZE, 1)
    sample = np.ma.masked_array(
        stored[::step, ::step], padding_mask is not None and padding_mask[::step, ::step]
    )
    values = sample.compressed()
    if (border_value := find_border_value(sample)) is not None:
        values = values[values != border_value]
    if not values.size:
        return False
    output = table[values]
    if not np.ptp(output):
        valid_values = stored if padding_mask is None else stored[~padding_mask]
        # The sample can miss a small object that the window shows.
        if valid_values.min() < valid_values.max() and not np.ptp(table[valid_values]):
            return True
    if _compute_robust_range(values) < MIN_STORED_LEVELS:
        return False
    max_fraction = MAX_SATURATED_FRACTION_CT if modality == "CT" else MAX_SATURATED_FRACTION
    for level in (0, 255):
        saturated = values[output == level]
        if (
            saturated.size > max_fraction * values.size
            and _compute_robust_range(saturated) >= MIN_STORED_LEVELS
        ):
            return True
    return _compute_robust_range(output) < MIN_OUTPUT_LEVELS


def _compute_robust_range(values: NDArray) -> float:
    """The difference of the `ROBUST_PERCENTILES`. Sorting is faster than `np.percentile`, and this runs per frame."""
    indices = [round(percentile / 100 * (values.size - 1)) for percentile in ROBUST_PERCENTILES]
    low, high = np.sort(values.astype(np.int32))[indices]
    return float(high - low)


def _has_inverse_presentation(tags: pydicom.Dataset) -> bool:
    return tags.PhotometricInterpretation == "MONOCHROME1" or tags.get("PresentationLUTShape") == "INVERSE"


def _build_window_tags(tags: pydicom.Dataset, window: tuple[float, float] | None) -> pydicom.Dataset | None:
    """The input of `apply_windowing`, without the rescale: a negative slope would invert its output."""
    function = "LINEAR" if window else str(tags.get("VOILUTFunction") or "LINEAR").upper()
    center, width = window or (
        _get_first_number(tags, keyword) for keyword in ("WindowCenter", "WindowWidth")
    )
    has_valid_width = width >= 1 if function == "LINEAR" else width > 0
    if not has_valid_width or not np.isfinite([center, width]).all():
        return None
    window_tags = pydicom.Dataset()
    window_tags.PhotometricInterpretation = "MONOCHROME2"
    window_tags.PixelRepresentation = 0
    window_tags.BitsStored = tags.BitsStored
    window_tags.VOILUTFunction = function
    window_tags.WindowCenter = float(center)
    window_tags.WindowWidth = float(width)
    return window_tags


def _get_first_number(tags: pydicom.Dataset, keyword: str) -> float:
    """NaN if the tag is absent, empty or malformed."""
    try:
        return float(np.ravel(np.array(tags.get(keyword), float))[0])
    except ValueError, IndexError:
        return np.nan


def _apply_modality_transform(stored: NDArray, tags: pydicom.Dataset) -> NDArray:
    if tags.get("ModalityLUTSequence") and tags.get("Modality") not in PROJECTION_MODALITIES:
        return _apply_lut(stored, tags.ModalityLUTSequence[0])
    return stored * float(tags.get("RescaleSlope") or 1) + float(tags.get("RescaleIntercept") or 0)


def _apply_lut(values: NDArray, lut: pydicom.Dataset) -> NDArray:
    """pydicom cannot read a LUT with one byte per entry, and overflows its indices for 8-bit entries."""
    entry_count = lut.LUTDescriptor[0] % 2**16 or 2**16
    if isinstance(lut.LUTData, bytes):
        entries = np.frombuffer(lut.LUTData, ">u2" if lut.original_encoding[1] is False else "<u2")
    else:
        entries = np.atleast_1d(np.array(lut.LUTData, np.uint16))
    if len(entries) < entry_count and lut.LUTDescriptor[2] <= 8:
        entries = entries.astype("<u2").view(np.uint8)
    if len(entries) < entry_count:
        raise ValueError(
            f"its LUTData has {len(entries)} entries, but its LUTDescriptor declares {entry_count}"
        )
    return entries[(values.round().astype(np.int64) - lut.LUTDescriptor[1]).clip(0, entry_count - 1)]
