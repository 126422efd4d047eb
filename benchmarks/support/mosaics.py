"""Large test images, assembled as mosaics of a dataset's images."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import rasterio
from numpy.typing import NDArray

from mmtiny.data.dataset import Dataset
from mmtiny.io.preprocessing import PreprocessConfig


def iter_mosaic_strips(dataset: Dataset, size: int) -> Iterator[NDArray]:
    """Yield a square grayscale mosaic as (rows, size) uint8 strips, from top to bottom."""
    images = itertools.cycle(dataset)
    width, height = next(iter(dataset)).size_wh
    for top in range(0, size, height):
        row = [PreprocessConfig(1).read_image(next(images).file)[..., 0] for _ in range(0, size, width)]
        yield np.hstack(row)[: size - top, :size]


def write_mosaic_geotiff(dataset: Dataset, size: int, is_tiled: bool, directory: Path) -> Path:
    """Write a JPEG-compressed square GeoTIFF, unless it exists."""
    path = directory / f"{size}-{'tiled' if is_tiled else 'striped'}.tif"
    if path.exists():
        return path
    georeference = {"crs": "EPSG:32631", "transform": rasterio.Affine(0.1, 0, 500_000, 0, -0.1, 5_000_000)}
    layout = {"tiled": is_tiled, "compress": "jpeg", "photometric": "ycbcr"}
    with rasterio.open(path, "w", "GTiff", size, size, 3, dtype="uint8", **georeference, **layout) as raster:
        top = 0
        for strip in iter_mosaic_strips(dataset, size):
            raster.write(np.stack([strip] * 3), window=((top, top + len(strip)), (0, size)))
            top += len(strip)
    return path
