"""Lazily decoded images, read one window at a time for tiled inference."""

import threading
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mmtiny.errors import UserError
from mmtiny.io.image_reader import (
    select_bands,
    select_codec,
    validate_frame_size,
    validate_pixel_count,
    wrap_decoder_errors,
)
from mmtiny.io.intensity import compute_intensity_range, to_uint8
from mmtiny.io.pixel_size import read_georeference
from mmtiny.io.preprocessing import MAX_SCALE, PreprocessConfig, limit_size, resize_image, validate_pair_sizes
from mmtiny.structures.image import ImageRecord, Window

if TYPE_CHECKING:
    from mmtiny.io.codecs.tiff import Raster

MIN_WINDOWED_PIXELS = 2048 * 2048
# GDAL downsamples a larger window while reading it.
MAX_WINDOW_PIXELS = 3072 * 3072


class ImageSource:
    """An image that is decoded in full, once, by the first thread that reads it.

    Args:
        load_pixels: Returns (H, W, C) uint8, like `PreprocessConfig.read_image`.

    Attributes:
        error: The decoding or validation error, once one has occurred.
        scale_xy: The factors from image pixels to input pixels, once a predictor has selected them.
    """

    def __init__(self, image: ImageRecord, load_pixels: Callable[[], NDArray]) -> None:
        self.image = image
        self.scale_xy: tuple[float, float] | None = None
        self.error: UserError | None = None
        self._load_pixels = load_pixels
        self._pixels: NDArray | None = None
        self._lock = threading.Lock()

    def read_window(self, window: Window, size_wh: tuple[int, int]) -> NDArray:
        """The (H, W, C) uint8 pixels of the xyxy `window`, resized to `size_wh`."""
        with self._lock:
            if self._pixels is None:
                self._pixels = self._load_pixels()
        left, top, right, bottom = window
        return resize_image(self._pixels[top:bottom, left:right], size_wh)

    def is_fully_masked(self, window: Window) -> bool:
        """Whether `window` is known to contain only no-data pixels, so that inference can skip it."""
        return False

    def read_overview(self, max_size: int) -> NDArray:
        """The full image, downscaled to a long side of at most `max_size` pixels."""
        return self.read_window((0, 0, *self.image.size_wh), limit_size(self.image.size_wh, max_size))

    def prepare_overview(self, max_size: int) -> None:
        """Call before reading the tiles if `read_overview` will follow them."""


class WindowedRasterSource(ImageSource):
    """A large raster, decoded by window. High-bit-depth pixels use the full image's range, as in training."""

    # The size of GDAL's block cache is a process-wide setting.
    _gdal_lock = threading.RLock()

    def __init__(self, image: ImageRecord, preprocess: PreprocessConfig) -> None:
        super().__init__(image, partial(preprocess.read_image, image.file, image.frame))
        self.preprocess = preprocess
        self._overview: NDArray | None = None

    @cached_property
    def _rasters(self) -> dict[Path, tuple[Raster, ArrayLike | None]]:
        """The open raster and the intensity range of each input file."""
        from mmtiny.io.codecs import tiff

        frame_index = self.image.frame or 0
        rasters = {}
        for path, bands in self.preprocess.get_input_files(self.image.file).items():
            with wrap_decoder_errors(path):
                raster = tiff.Raster(path, frame_index, bands)
                if path == self.image.file:
                    validate_frame_size(frame_index, raster.file.shape[::-1], self.image.size_wh)
                value_range: ArrayLike | None = self.preprocess.intensity
                if raster.is_high_bit_depth and value_range is None:
                    shape = (*raster.file.shape, len(raster.bands))
                    value_range = compute_intensity_range(raster.iter_strips(), shape)
            rasters[path] = raster, value_range
        validate_pair_sizes({path: raster.file.shape for path, (raster, _) in rasters.items()})
        return rasters

    def read_window(self, window: Window, size_wh: tuple[int, int]) -> NDArray:
        left, top, right, bottom = window
        decoded_size_wh = size_wh if (right - left) * (bottom - top) > MAX_WINDOW_PIXELS else None
        decoded = []
        with self._gdal_lock:
            for path, (raster, value_range) in self._rasters.items():
                with wrap_decoder_errors(path):
                    decoded.append((path, raster.read(window, decoded_size_wh), value_range))
        pixels = self.preprocess.stack_modalities(
            {path: to_uint8(values, value_range) for path, values, value_range in decoded}
        )
        self._update_overview(window, pixels)
        return resize_image(pixels, size_wh)

    def _update_overview(self, window: Window, pixels: NDArray) -> None:
        if self._overview is None:
            return
        scale_xy = np.divide(self._overview.shape[1::-1], self.image.size_wh)
        left, top, right, bottom = (np.tile(scale_xy, 2) * window).round().astype(int).tolist()
        if right > left and bottom > top:
            self._overview[top:bottom, left:right] = resize_image(pixels, (right - left, bottom - top))

    def prepare_overview(self, max_size: int) -> None:
        """Assemble the overview from the tiles, to avoid decoding the raster twice."""
        width, height = limit_size(self.image.size_wh, max_size)
        self._overview = np.zeros((height, width, self.preprocess.channels), np.uint8)

    def read_overview(self, max_size: int) -> NDArray:
        if self._overview is None:
            return super().read_overview(max_size)
        return resize_image(self._overview, limit_size(self.image.size_wh, max_size))

    def is_fully_masked(self, window: Window) -> bool:
        with self._gdal_lock, wrap_decoder_errors(self.image.file):
            raster, _ = self._rasters[self.image.file]
            return raster.is_fully_masked(window)


def read_gsd(path: Path) -> float | None:
    """The ground sample distance in meters per pixel, or None without a valid georeference."""
    georeference = read_georeference(path)
    try:
        return georeference.compute_gsd() if georeference else None
    except Exception:  # GDAL's errors for coordinates outside the CRS domain have no public type.
        return None


def build_file_source(image: ImageRecord, preprocess: PreprocessConfig) -> ImageSource:
    """A source for the file of `image`, whose `size_wh` must already be set from the header."""
    if select_codec(image.file) == "tiff" and image.size_wh[0] * image.size_wh[1] > MIN_WINDOWED_PIXELS:
        return WindowedRasterSource(image, preprocess)
    return ImageSource(image, partial(preprocess.read_image, image.file, image.frame))


def build_array_source(
    pixels: NDArray, preprocess: PreprocessConfig, image: ImageRecord | None = None
) -> ImageSource:
    """A source for (H, W) or (H, W, bands) `pixels` of any bit depth, RGB if in color. Sets `image.size_wh`."""
    image = image or ImageRecord("The array")
    if pixels.ndim not in (2, 3) or not pixels.size or pixels.dtype.kind not in "uif":
        raise UserError(
            f"{image.name} has shape {pixels.shape} and dtype {pixels.dtype}. "
            "Pass a non-empty numeric array of shape (height, width) or (height, width, bands)."
        )
    image.size_wh = pixels.shape[1], pixels.shape[0]
    validate_pixel_count(image.name, image.size_wh)

    def load_pixels() -> NDArray:
        selected = select_bands(np.atleast_3d(pixels), preprocess.bands, image.name)
        if preprocess.channels != 4 and _is_opaque_rgba(selected):
            selected = selected[..., :3]
        return preprocess.convert_pixels(selected, preprocess.channels, image.name)

    return ImageSource(image, load_pixels)


def _is_opaque_rgba(pixels: NDArray) -> bool:
    return bool(pixels.shape[2] == 4 and pixels.dtype == np.uint8 and pixels[..., 3].min() == 255)


def compute_training_scale(
    source: ImageSource, preprocess: PreprocessConfig, gsd: float | None = None
) -> float:
    """`PreprocessConfig.compute_scale`, but reject a `gsd` (meters per pixel) too coarse to resolve objects."""
    scale = preprocess.compute_scale(source.image.size_wh, gsd)
    gsd_ratio = scale / preprocess.compute_scale(source.image.size_wh)
    if gsd_ratio > MAX_SCALE:
        raise UserError(
            f"{source.image.name} has a ground sample distance of {gsd:.3g} m, {gsd_ratio:.0f} times what the "
            "model was trained on. Use a higher-resolution image, correct its georeference, or pass `gsd` "
            "for inference."
        )
    return scale
