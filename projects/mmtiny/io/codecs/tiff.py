"""The GDAL codec: TIFF and other raster formats, of any bit depth and band count. Pages are frames."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import rasterio
from numpy.typing import NDArray
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.errors import NotGeoreferencedWarning

from mmtiny.io.codecs.local_rasters import configure_gdal, open_container, open_raster
from mmtiny.io.image_reader import DicomWindow, select_bands, validate_bands
from mmtiny.io.intensity import invert_pixels, mask_pixels
from mmtiny.structures.image import ImageMetadata, Window

if TYPE_CHECKING:
    from mmtiny.io.georeference import Georeference


RGB_BANDS = [ColorInterp.red, ColorInterp.green, ColorInterp.blue]
MIN_CACHE_BYTES = 48 << 20
VALUES_PER_STRIP = 1 << 23


def _get_default_bands(raster: rasterio.DatasetReader) -> list[int]:
    """The one-based numbers of all bands except alpha, in RGB order for a color image."""
    interpretations = list(raster.colorinterp)
    bands = [band for band, color in enumerate(interpretations, 1) if color != ColorInterp.alpha]
    if len(bands) == 3 and set(RGB_BANDS) <= set(interpretations):
        return [interpretations.index(color) + 1 for color in RGB_BANDS]
    return bands


def _is_min_is_white(raster: rasterio.DatasetReader) -> bool:
    if raster.driver != "VRT":
        return bool(raster.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE") == "YES")
    # A VRT exposes the stored values of its sources without that tag, unless it expands their palette.
    source_name = next((name for name in raster.files if name.lower().endswith((".tif", ".tiff"))), None)
    if source_name is None:
        return False
    with open_raster(Path(source_name)) as source:
        is_expanded = source.colorinterp[0] == ColorInterp.palette != raster.colorinterp[0]
        return _is_min_is_white(source) and not is_expanded


def _has_palette(raster: rasterio.DatasetReader) -> bool:
    """GDAL gives some min-is-white images a synthetic palette, which would lose their bit depth."""
    return raster.colorinterp[0] == ColorInterp.palette and not _is_min_is_white(raster)


def read_header(path: Path) -> ImageMetadata:
    with configure_gdal(), open_container(path) as container:
        page_count = len(container.subdatasets) or 1
        with nullcontext(container) if container.count else open_raster(path) as raster:
            band_count = 3 if _has_palette(raster) else len(_get_default_bands(raster))
            return ImageMetadata((raster.width, raster.height), band_count, page_count)


def read_frame(path: Path, frame_index: int, bands: Sequence[int] | None, window: DicomWindow) -> NDArray:
    """Decode one page in full; `window` does not apply."""
    with Raster(path, frame_index, bands) as raster:
        return raster.read()


class Raster:
    """One page of a file, open for reading by window. Only one thread may use it at a time.

    Args:
        bands: One-based band numbers. None selects all except alpha, in RGB order for a color image.
    """

    def __init__(self, path: Path, page: int = 0, bands: Sequence[int] | None = None) -> None:
        with configure_gdal():
            self.file = open_raster(path, page)
            self.palette = None
            if _has_palette(self.file):
                colors = np.array([[color[:3] for color in self.file.colormap(1).values()]], np.uint8)
                self.palette = select_bands(colors, bands, path)[0]
                bands = [1]
            self.bands = list(bands or _get_default_bands(self.file))
            validate_bands(self.bands, self.file.count, path)
            self.dtype = np.dtype(self.file.dtypes[self.bands[0] - 1].replace("complex_int16", "complex64"))
            self.is_high_bit_depth = self.dtype != np.uint8 and self.palette is None
            self._is_inverted = _is_min_is_white(self.file)
            self._bit_depth = int(
                self.file.tags(1, ns="IMAGE_STRUCTURE").get("NBITS", 8 * self.dtype.itemsize)
            )
            # GDAL's mask ignores alpha in float and multispectral rasters, and if a no-data value is set.
            alpha_bands = [
                band for band, color in enumerate(self.file.colorinterp, 1) if color == ColorInterp.alpha
            ]
            # A selected "alpha" band is data, typically near infrared.
            self._alpha_band = next((band for band in alpha_bands if band not in self.bands), None)
            flags = self.file.mask_flag_enums[self.bands[0] - 1]
            self._has_mask_band = MaskFlags.alpha not in flags and (
                MaskFlags.per_dataset in flags or not flags
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def read(self, window: Window | None = None, size_wh: tuple[int, int] | None = None) -> NDArray:
        """(H, W, bands), averaged down to `size_wh` if given. Invalid pixels are masked, or 0 in uint8.

        A no-data value is ignored in uint8 data, where saturated objects often have that value too.
        """
        window = window or (0, 0, self.file.width, self.file.height)
        left, top, right, bottom = window
        width, height = size_wh or (right - left, bottom - top)
        pixels = np.empty((height, width, len(self.bands)), self.dtype)
        is_tile = not size_wh and (height, width) != self.file.shape
        with configure_gdal(GDAL_CACHEMAX=self._compute_cache_bytes(height if is_tile else 0)):
            self.file.read(
                self.bands,
                out=pixels.transpose(2, 0, 1),
                window=((top, bottom), (left, right)),
                resampling=Resampling.average if self.palette is None else Resampling.nearest,
            )
            invalid_mask = self._read_invalid_mask(window, (height, width))
        if self.palette is not None:
            return mask_pixels(self.palette.take(pixels[..., 0], axis=0, mode="clip"), invalid_mask)
        nodata_values = [self.file.nodatavals[band - 1] for band in self.bands]
        if self.is_high_bit_depth and any(value is not None for value in nodata_values):
            nodata_mask = np.dstack(
                [pixels[..., index] == value for index, value in enumerate(nodata_values)]
            )
            invalid_mask = nodata_mask if invalid_mask is None else nodata_mask | invalid_mask[..., None]
        return mask_pixels(self._to_brightness(pixels), invalid_mask)

    def _to_brightness(self, pixels: NDArray) -> NDArray:
        if self.dtype.kind == "c":
            return np.abs(pixels)
        if self._is_inverted:
            pixels = invert_pixels(pixels, self._bit_depth)
        return pixels * np.uint8(255 // (2**self._bit_depth - 1)) if self._bit_depth < 8 else pixels

    def _read_invalid_mask(self, window: Window, size_hw: tuple[int, int]) -> NDArray | None:
        """(H, W), True where the alpha band or the mask band is 0; None if the raster has neither."""
        left, top, right, bottom = window
        options = {"window": ((top, bottom), (left, right)), "out_shape": size_hw}
        masks = []
        if self._alpha_band:
            masks.append(self.file.read(self._alpha_band, **options) == 0)
        if self._has_mask_band:
            masks.append(self.file.read_masks(self.bands[0], **options) == 0)
        return np.logical_or.reduce(masks) if masks else None

    def iter_strips(self) -> Iterator[NDArray]:
        """Yield the full page as (rows, W, bands) strips, from top to bottom."""
        height, width = self.file.shape
        row_count = max(VALUES_PER_STRIP // (width * len(self.bands)), 1)
        for top in range(0, height, row_count):
            yield self.read((0, top, width, min(top + row_count, height)))

    def is_fully_masked(self, window: Window) -> bool:
        """Whether the alpha band or the mask band marks all of the xyxy `window` as no-data."""
        if not self._alpha_band and not self._has_mask_band:
            return False
        left, top, right, bottom = window
        with configure_gdal(GDAL_CACHEMAX=self._compute_cache_bytes(bottom - top)):
            return bool(np.all(self._read_invalid_mask(window, (bottom - top, right - left))))

    def _compute_cache_bytes(self, tile_height: int) -> int:
        """The smallest block cache with which no block is decoded twice. GDAL's default is 5% of RAM."""
        block_height, block_width = self.file.block_shapes[0]
        is_striped = block_width >= self.file.width
        cached_row_count = min((tile_height if is_striped else 0) + 2 * block_height, self.file.height)
        row_bytes = self.file.width * (self.file.count + 1) * self.dtype.itemsize
        return MIN_CACHE_BYTES + cached_row_count * row_bytes


def write_tiff(path: Path, pixels: NDArray, georeference: Georeference | None = None) -> None:
    """Save (H, W, bands) pixels losslessly as a TIFF, with their mask if they have one."""
    height, width, band_count = pixels.shape
    with (
        warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning),
        rasterio.open(
            path,
            "w",
            "GTiff",
            width,
            height,
            band_count,
            dtype=pixels.dtype,
            compress="deflate",
            photometric="minisblack",
            crs=georeference and georeference.crs,
            transform=georeference and rasterio.Affine(*georeference.affine.ravel()),
        ) as raster,
    ):
        raster.write(np.ma.getdata(pixels).transpose(2, 0, 1))
        if np.ma.is_masked(pixels):
            raster.write_mask(~np.ma.getmaskarray(pixels).any(axis=2))
