"""Digital subtraction angiography, as specified by the DICOM Mask module (PS3.3 C.7.6.10)."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

import cv2
import numpy as np
import pydicom
from numpy.typing import NDArray

from mmtiny.io.codecs.dicom_display import is_inverted
from mmtiny.io.codecs.dicom_file import DicomFile
from mmtiny.io.intensity import compute_intensity_range, invert_pixels, to_uint8

CACHED_FRAME_COUNT = 16


class MaskAssignment(NamedTuple):
    """How one frame is subtracted.

    Attributes:
        mask_indices: The zero-based indices of the frames whose mean is the mask.
        shift_xy: The translation of the mask in pixels, to the right and down.
        averaged_count: The number of contrast frames to average, starting at this one.
    """

    mask_indices: tuple[int, ...]
    shift_xy: tuple[float, float] = (0, 0)
    averaged_count: int = 1


class Subtraction:
    """The subtracted frames of one file. The zero-based `mask_index` overrides its Mask module."""

    def __init__(self, file: DicomFile, mask_index: int | None) -> None:
        self.file = file
        assignments = assign_masks(file.tags, file.frame_count) if mask_index is None else {}
        default = MaskAssignment((mask_index or 0,))
        self._assignments = assignments or dict.fromkeys(range(file.frame_count), default)
        self._assigned_indices = sorted(self._assignments)
        self._mask_assignments = {
            index: MaskAssignment(indices)
            for indices in {assignment.mask_indices for assignment in self._assignments.values()}
            for index in indices
        }
        self._read_log_frame = lru_cache(CACHED_FRAME_COUNT)(self._decode_log_frame)
        self._get_mask = lru_cache(2)(self._compute_mask)

    def subtract_frame(self, frame_index: int) -> NDArray:
        """(H, W, 1) uint8: 128 where nothing changed, on one scale for all frames."""
        return to_uint8(self._compute_difference(frame_index) / self._max_difference, (-1, 1))

    @cached_property
    def _max_difference(self) -> float:
        maximum = 0.0
        for index in self._assigned_indices:
            try:
                difference = self._compute_difference(index)
            except ValueError, RuntimeError, StopIteration:
                continue  # A corrupt frame is reported when it is requested.
            limits = compute_intensity_range([difference], difference.shape, detect_border=False)
            maximum = max(maximum, abs(limits.low.item()), abs(limits.high.item()))
        return maximum or 1.0

    def _get_assignment(self, frame_index: int) -> MaskAssignment:
        """Outside every frame range, a mask frame is its own mask, and others use the nearest frame's."""
        if assignment := self._assignments.get(frame_index) or self._mask_assignments.get(frame_index):
            return assignment
        position = bisect_left(self._assigned_indices, frame_index)
        neighbors = self._assigned_indices[max(position - 1, 0) : position + 1]
        return self._assignments[min(neighbors, key=lambda index: abs(index - frame_index))]

    def _compute_difference(self, frame_index: int) -> NDArray:
        assignment = self._get_assignment(frame_index)
        stop = min(frame_index + assignment.averaged_count, self.file.frame_count)
        contrast = self._average_frames(tuple(range(frame_index, stop)))
        return (contrast - self._get_mask(assignment))[..., None]

    def _average_frames(self, indices: tuple[int, ...]) -> NDArray:
        return np.asarray(sum(map(self._read_log_frame, indices))) / len(indices)

    def _compute_mask(self, assignment: MaskAssignment) -> NDArray:
        mask = self._average_frames(assignment.mask_indices)
        if not any(assignment.shift_xy):
            return mask
        translation = np.column_stack([np.eye(2), assignment.shift_xy])
        return cv2.warpAffine(mask, translation, mask.shape[::-1], borderMode=cv2.BORDER_REPLICATE)

    def _decode_log_frame(self, frame_index: int) -> NDArray:
        """(H, W) float32. Attenuation is multiplicative, so anatomy cancels only between logarithms.

        With a PixelIntensityRelationshipSign, values rise with X-ray intensity, so contrast agent is dark.
        Without one, they have the display polarity.
        """
        tags = self.file.tags
        stored = next(self.file.decode_frames([frame_index]))
        sign = tags.get("PixelIntensityRelationshipSign")
        if sign == -1:
            stored = invert_pixels(stored, tags.get("BitsStored"))
        levels = stored.astype(np.float32)
        if tags.get("PixelIntensityRelationship") == "LIN":
            levels = np.log1p(levels.clip(0))
        return -levels if not sign and is_inverted(tags) else levels


def assign_masks(tags: pydicom.Dataset, frame_count: int) -> dict[int, MaskAssignment]:
    """By frame index, for the frames that MaskSubtractionSequence covers. The first applicable item is used."""
    assignments: dict[int, MaskAssignment] = {}
    for item in tags.get("MaskSubtractionSequence") or []:
        row_shift, column_shift = _list_values(item, "MaskSubPixelShift") or (0, 0)
        # PS3.3 C.7.6.10: a positive row offset moves the mask down, and a positive column offset moves it left.
        shift_xy = (-column_shift, row_shift)
        averaged_count = max(item.get("ContrastFrameAveraging") or 1, 1)
        for frame_index, mask_indices in _pair_frames_with_masks(item, frame_count):
            assignments.setdefault(frame_index, MaskAssignment(mask_indices, shift_xy, averaged_count))
    return assignments


def _pair_frames_with_masks(item: pydicom.Dataset, frame_count: int) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Frame index and mask indices for one item. DICOM numbers frames from 1."""
    operation = item.get("MaskOperation") or "AVG_SUB"
    if operation == "NONE":
        return
    if operation not in ("AVG_SUB", "TID", "REV_TID"):
        raise ValueError("its MaskOperation is not AVG_SUB, TID, REV_TID or NONE; pass `mask_frame`")
    limits = _list_values(item, "ApplicableFrameRange") or [1, frame_count]
    offset = item.get("TIDOffset") or 1
    averaged_masks = tuple(
        number - 1 for number in _list_values(item, "MaskFrameNumbers") if 0 < number <= frame_count
    )
    for first, last in zip(limits[::2], limits[1::2], strict=False):
        for number in range(max(first, 1), min(last, frame_count) + 1):
            if operation == "AVG_SUB":
                yield number - 1, averaged_masks or (0,)
                continue
            mask_number = number - offset if operation == "TID" else limits[0] - offset - (number - limits[0])
            if 0 < mask_number <= frame_count:
                yield number - 1, (mask_number - 1,)


def _list_values(item: pydicom.Dataset, keyword: str) -> list:
    value = item.get(keyword)
    return [] if value is None else np.atleast_1d(value).tolist()
