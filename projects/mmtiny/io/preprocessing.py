"""Conversion of an image file to a network input. Checkpoints store the config, so all commands share it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from mmtiny.errors import UserError
from mmtiny.io.image_reader import DicomWindow, read_pixels
from mmtiny.io.intensity import to_uint8
from mmtiny.io.pixel_size import PixelSize
from mmtiny.io.rgb_ir import find_infrared_file

PAD_VALUE = 114
# Inputs are padded to a multiple of the coarsest stride.
SIZE_DIVISOR = 32
MAX_SCALE = 8
# A smaller difference in ground sample distance (GSD) is not worth the blur of resampling.
GSD_TOLERANCE = 1.1
MAX_OPENCV_BANDS = 4


@dataclass(frozen=True)
class PreprocessConfig:
    """The preprocessing of a model. Equality ignores the fields that do not affect training.

    Attributes:
        channels: The number of input channels of the network.
        input_size: The long side that images are resized to, if any.
        intensity: The high-bit-depth values that map to 0 and 255. None uses each image's own range.
        pair: For RGB-IR fusion, a token of the RGB image's path and its replacement in the infrared path.
        max_object_size: The long side of the largest training boxes, in input pixels. Sets the tile overlap.
        scale: The resize factor for every image, if there is no `input_size`.
        max_train_image_size: The largest long side of any training image. Larger images use that image's scale.
        gsd_range: The minimum and maximum GSD in training, in meters per input pixel, if known.
        window: For DICOM, a center and width, or whether to apply the header's window.
        bands: The one-based band numbers to read. None selects all.
        fixed_input_size: The width and height of every input, for a network that needs its training size.
        min_train_image_size: The smallest long side of any training image, if recorded.
        pixel_size_plane: The `PixelSize.plane` in which `gsd_range` is measured.
    """

    channels: int
    input_size: int | None = None
    intensity: tuple[float, float] | None = None
    pair: tuple[str, str] | None = None
    max_object_size: int = field(default=256, compare=False)
    scale: float = 1.0
    max_train_image_size: int | None = field(default=None, compare=False)
    gsd_range: tuple[float, float] | None = field(default=None, compare=False)
    window: DicomWindow = False
    bands: tuple[int, ...] | None = None
    fixed_input_size: int | None = None
    min_train_image_size: int | None = field(default=None, compare=False)
    pixel_size_plane: str = field(default="ground", compare=False)

    def read_image(self, path: Path, frame: int | None = None) -> NDArray:
        """(H, W, C) uint8 at the original size. C is `channels`, or 1 for a grayscale image."""
        files = self.get_input_files(path)
        return self.stack_modalities(
            {file: read_pixels(file, frame, bands, self.window) for file, bands in files.items()}
        )

    def get_input_files(self, path: Path) -> dict[Path, tuple[int, ...] | None]:
        """Map `path`, and for RGB-IR fusion its infrared file, to the bands to read."""
        files = {path: self.bands}
        if self.pair is not None:
            files[find_infrared_file(path, self.pair)] = None
        return files

    def stack_modalities(self, pixels_by_path: dict[Path, NDArray]) -> NDArray:
        """Combine the decoded files of `get_input_files` into one (H, W, C) uint8 image."""
        (path, pixels), *infrared_items = pixels_by_path.items()
        if not infrared_items:
            return self.convert_pixels(pixels, self.channels, path)
        infrared_path, infrared = infrared_items[0]
        validate_pair_sizes({path: pixels.shape[:2], infrared_path: infrared.shape[:2]})
        color = self.convert_pixels(pixels, self.channels - 1, path)
        color = np.broadcast_to(color, (*color.shape[:2], self.channels - 1))
        return np.dstack([color, self.convert_pixels(infrared, 1, infrared_path)])

    def convert_pixels(self, pixels: NDArray, channels: int, source: object) -> NDArray:
        """Convert (H, W, bands) of any bit depth to uint8. Grayscale keeps one band, for later broadcasting."""
        band_count = pixels.shape[2]
        if band_count != channels and {band_count, channels} != {1, 3}:
            remedy = "Select bands with `bands`" if band_count > channels else "Use matching images"
            raise UserError(f"{source} has {band_count} bands, and the model takes {channels}. {remedy}.")
        pixels = np.ascontiguousarray(to_uint8(pixels, self.intensity))
        if band_count == 3 and channels == 1:
            return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
        return pixels

    def compute_scale(self, size_wh: tuple[int, int], gsd: float | None = None) -> float:
        """The resize factor that matches the training scale. `gsd` is the image's, in meters per pixel."""
        long_side = min(max(size_wh), self.max_train_image_size or math.inf)
        scale = self.input_size / long_side if self.input_size else self.scale
        if gsd and self.gsd_range:
            min_gsd, max_gsd = self.gsd_range
            input_gsd = min(max(gsd / scale, min_gsd), max_gsd)
            gsd_scale = gsd / input_gsd
            if not 1 / GSD_TOLERANCE < gsd_scale / scale < GSD_TOLERANCE:
                return gsd_scale
        return scale

    def compute_input_size(self, size_wh: tuple[int, int]) -> tuple[int, int]:
        return compute_scaled_size(size_wh, self.compute_scale(size_wh))

    def compute_scale_xy(self, size_wh: tuple[int, int]) -> NDArray:
        return np.divide(self.compute_input_size(size_wh), size_wh)

    def resize_to_input(self, pixels: NDArray) -> NDArray:
        return resize_image(pixels, self.compute_input_size((pixels.shape[1], pixels.shape[0])))


def validate_pair_sizes(sizes: Mapping[Path, object]) -> None:
    if len(set(sizes.values())) > 1:
        raise UserError(
            f"{' and '.join(map(str, sizes))} differ in size. Register the pair to one size first."
        )


def compute_axis_scales(scale: float, pixel_size: PixelSize | None) -> tuple[float, float]:
    """(x, y) factors with the geometric mean `scale` that make non-square pixels square."""
    aspect_ratio = pixel_size.x / pixel_size.y if pixel_size else 1
    if not GSD_TOLERANCE < max(aspect_ratio, 1 / aspect_ratio) <= MAX_SCALE**2:
        return scale, scale
    return scale * math.sqrt(aspect_ratio), scale / math.sqrt(aspect_ratio)


def compute_scaled_size(size_wh: tuple[int, int], scale: float | tuple[float, float]) -> tuple[int, int]:
    scale_x, scale_y = scale if isinstance(scale, tuple) else (scale, scale)
    return max(round(size_wh[0] * scale_x), 1), max(round(size_wh[1] * scale_y), 1)


def limit_size(size_wh: tuple[int, int], max_size: int) -> tuple[int, int]:
    """`size_wh`, downscaled if its long side exceeds `max_size`."""
    return compute_scaled_size(size_wh, min(max_size / max(size_wh), 1))


def resize_image(pixels: NDArray, size_wh: tuple[int, int]) -> NDArray:
    """Resize (H, W, bands) `pixels`: by area averaging if the width decreases, and otherwise bilinearly."""
    if size_wh == pixels.shape[1::-1]:
        return pixels
    interpolation = cv2.INTER_AREA if size_wh[0] < pixels.shape[1] else cv2.INTER_LINEAR
    groups = split_band_groups(pixels)
    return np.dstack([cv2.resize(group, size_wh, interpolation=interpolation) for group in groups])


def split_band_groups(pixels: NDArray) -> list[NDArray]:
    """Split (H, W, bands) `pixels` into views with at most the number of bands that OpenCV can resample."""
    starts = range(0, pixels.shape[2], MAX_OPENCV_BANDS)
    return [pixels[..., start : start + MAX_OPENCV_BANDS] for start in starts]
