"""The pydicom codec: single-frame and multi-frame DICOM images."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom.pixels import apply_color_lut

from mmtiny.errors import UserError
from mmtiny.io.codecs.dicom_display import (
    PROJECTION_MODALITIES,
    build_window_table,
    compute_padding_mask,
    is_window_stale,
    normalize_polarity,
)
from mmtiny.io.codecs.dicom_file import CACHED_FILE_COUNT, open_dicom_file
from mmtiny.io.image_reader import DicomWindow, select_bands
from mmtiny.io.intensity import mask_pixels
from mmtiny.structures.image import ImageMetadata, get_file_version

if TYPE_CHECKING:
    from mmtiny.io.codecs.dicom_subtraction import Subtraction

XRAY_MODALITIES = (*PROJECTION_MODALITIES, "CR", "DX", "MG")


def read_header(path: Path) -> ImageMetadata:
    return open_dicom_file(path).metadata


def read_frame(path: Path, frame_index: int, bands: Sequence[int] | None, window: DicomWindow) -> NDArray:
    """Decode one frame. Consecutive calls for one file share its tags and window table."""
    dicom = _open_cached(path, get_file_version(path), window)
    return select_bands(next(dicom.iter_frames([frame_index])), bands, path)


@lru_cache(maxsize=CACHED_FILE_COUNT)
def _open_cached(path: Path, _version: object, window: DicomWindow) -> MultiFrameDicom:
    return MultiFrameDicom(path, window)


class MultiFrameDicom:
    """The frames of one file, each (H, W, bands) with higher values brighter. Padding is masked, or 0 in uint8.

    Args:
        window: A center and width give uint8 frames. True applies the header's window, unless it is absent or
            stale. Frames without a window keep their bit depth.
    """

    def __init__(self, path: Path, window: DicomWindow = False) -> None:
        self.path = path
        self.window = window
        self.file = open_dicom_file(path)
        self.tags = self.file.tags
        self.frame_count = self.file.frame_count
        self.is_gray = self.file.is_gray
        self._subtractions: dict[int | None, Subtraction] = {}

    def iter_frames(self, indices: Sequence[int] | None = None) -> Iterator[NDArray]:
        """Yield the frames with the zero-based `indices`, or all frames."""
        frame_indices = range(self.frame_count) if indices is None else indices
        stored_frames = self.file.decode_frames(indices)
        for frame_index in frame_indices:
            stored = next(stored_frames, None)
            if stored is None:
                raise ValueError(f"its pixel data ends before frame {frame_index} of {self.frame_count}")
            if self.is_gray:
                yield self._convert_gray_frame(stored, self.file.get_frame_tags(frame_index))
            elif isinstance(self.window, tuple):
                raise UserError(f"{self.path} is a color image, which has no window. Omit `window`.")
            elif self.tags.PhotometricInterpretation == "PALETTE COLOR":
                yield apply_color_lut(stored, self.tags)[..., :3]
            else:
                yield stored

    def iter_subtracted_frames(
        self, indices: Sequence[int] | None, mask_frame: int | None
    ) -> Iterator[NDArray]:
        """(H, W, 1) uint8 frames minus their masks: 128 where nothing changed, on one scale for the file.

        Args:
            mask_frame: A zero-based index. None uses the Mask module, or else the first frame.
        """
        if not self.is_gray or self.frame_count < 2 or not 0 <= (mask_frame or 0) < self.frame_count:
            raise UserError(
                f"{self.path} has {self.frame_count} {'grayscale' if self.is_gray else 'color'} frame(s), so "
                f"frame {mask_frame or 0} cannot be its mask. Subtraction needs at least 2 grayscale frames. "
                "Pass a valid `mask_frame`, or omit `subtract`."
            )
        if mask_frame not in self._subtractions:
            # This imports OpenCV, which reading headers does not need.
            from mmtiny.io.codecs.dicom_subtraction import Subtraction

            self._subtractions[mask_frame] = Subtraction(self.file, mask_frame)
        frame_indices = range(self.frame_count) if indices is None else indices
        return map(self._subtractions[mask_frame].subtract_frame, frame_indices)

    @property
    def spacing(self) -> tuple[tuple[float, float], str] | None:
        """The (x, y) pixel spacing in millimeters and its `PixelSize.plane`, or None if there is none."""
        # DICOM stores the row spacing (y) first.
        calibrated_yx = self._get_positive_values("PixelSpacing", 2)
        imager_yx = self._get_positive_values("ImagerPixelSpacing", 2)
        if calibrated_yx and calibrated_yx != imager_yx:
            has_calibration = imager_yx or self.tags.get("PixelSpacingCalibrationType")
            is_xray = self.tags.get("Modality") in XRAY_MODALITIES
            plane = "unknown" if is_xray and not has_calibration else "patient"
            return (calibrated_yx[1], calibrated_yx[0]), plane
        if not imager_yx:
            return None
        if magnification := self._compute_magnification():
            return (imager_yx[1] / magnification, imager_yx[0] / magnification), "isocentre"
        return (imager_yx[1], imager_yx[0]), "detector"

    def _compute_magnification(self) -> float | None:
        """The declared magnification factor, or else the ratio of the source distances."""
        if declared := self._get_positive_values("EstimatedRadiographicMagnificationFactor", 1):
            return declared[0]
        detector_distance = self._get_positive_values("DistanceSourceToDetector", 1)
        patient_distance = self._get_positive_values("DistanceSourceToPatient", 1)
        patient_distance = patient_distance or self._get_positive_values("DistanceSourceToIsocenter", 1)
        return detector_distance[0] / patient_distance[0] if detector_distance and patient_distance else None

    def _get_positive_values(self, keyword: str, value_count: int) -> list[float] | None:
        """The values of a tag, or None unless it has exactly `value_count` finite positive values."""
        values = np.atleast_1d(np.array(self.tags.get(keyword) or 0, float)).tolist()
        is_valid = len(values) == value_count and all(0 < value < math.inf for value in values)
        return values if is_valid else None

    def _convert_gray_frame(self, stored: NDArray, frame_tags: pydicom.Dataset) -> NDArray:
        padding_mask = compute_padding_mask(stored, frame_tags)
        table = self._window_table if frame_tags is self.tags else self._build_window_table(frame_tags)
        if table is not None and self.window is True:
            table = None if is_window_stale(table, stored, padding_mask, self.tags.get("Modality")) else table
        pixels = normalize_polarity(stored, frame_tags) if table is None else table[stored]
        return mask_pixels(pixels[..., None], padding_mask)

    @cached_property
    def _window_table(self) -> NDArray | None:
        return self._build_window_table(self.tags)

    def _build_window_table(self, tags: pydicom.Dataset) -> NDArray | None:
        explicit_window = self.window if isinstance(self.window, tuple) else None
        if self.window and tags.BitsAllocated in (8, 16):
            return build_window_table(tags, explicit_window)
        if explicit_window:
            raise UserError(
                f"{self.path} has {tags.BitsAllocated}-bit pixels, but `window` needs 8 or 16 bits. Omit it."
            )
        return None
