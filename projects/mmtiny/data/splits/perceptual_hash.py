"""A 256-bit perceptual hash of an image: the signs of the low-frequency DCT coefficients of its thumbnail."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmtiny.errors import UserError
from mmtiny.io.codecs.pillow import convert_pil_image, open_image
from mmtiny.io.image_reader import compute_decoder_thread_count, get_suffix, read_pixels, wrap_decoder_errors
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.concurrency import map_in_threads
from mmtiny.utils.logging import Progress

# Checkpoints store these hashes, so a change to any constant here is a format change.
THUMBNAIL_SIZE = 64
FREQUENCY_COUNT = 16
BLUR_SIGMA = 2
# Larger rasters are otherwise read in windows; decoding one whole could exhaust memory.
MAX_HASHED_PIXELS = 100_000_000

_POSITIONS = np.arange(THUMBNAIL_SIZE)
_DCT_BASIS = np.cos(np.pi * np.outer(np.arange(1, FREQUENCY_COUNT + 1), _POSITIONS + 0.5) / THUMBNAIL_SIZE)
_BLUR = np.exp(-0.5 * ((_POSITIONS[:, None] - _POSITIONS) / BLUR_SIGMA) ** 2)
_BLUR /= _BLUR.sum(axis=1, keepdims=True)


def hash_pixels(pixels: NDArray) -> str | None:
    """Return the hash of (H, W, bands) pixels as hexadecimal, or None if they have too little structure."""
    thumbnail = _make_thumbnail(pixels)
    value_range = np.ptp(thumbnail)
    if not value_range:
        return None
    detail = thumbnail - _BLUR @ thumbnail @ _BLUR.T
    # Clipping stops a collimator edge or an overlay, which unrelated images share, from determining the signs.
    limit = max(np.quantile(np.abs(detail), 0.6), value_range / 500)
    coefficients = _DCT_BASIS @ detail.clip(-limit, limit) @ _DCT_BASIS.T
    # The coefficients of gradients, stripes and symmetric shapes are mostly 0, and their signs are arbitrary.
    if np.median(np.abs(coefficients)) < limit / 100:
        return None
    return np.packbits(coefficients > 0).tobytes().hex()


def _make_thumbnail(pixels: NDArray) -> NDArray:
    step_y, step_x = (max(1, side // 1024) for side in pixels.shape[:2])
    sampled = pixels[::step_y, ::step_x]
    if isinstance(
        sampled, np.ma.MaskedArray
    ):  # A no-data value such as -9999 would dominate the valid range.
        sampled = sampled.filled(sampled.min() if sampled.count() else 0)
    bands = np.moveaxis(sampled, 2, 0)
    # RGB uses the weights of JPEG's luminance channel, which is all that is decoded of a JPEG file.
    weights = (0.299, 0.587, 0.114) if len(bands) == 3 else (1,) * len(bands)
    gray = np.zeros(bands.shape[1:], np.float32)
    for band, weight in zip(bands, weights, strict=True):
        gray += band * np.float32(weight)
    image = Image.fromarray(np.nan_to_num(gray, copy=False, posinf=0, neginf=0))
    return np.asarray(image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR), np.float64)


def _decode_reduced(path: Path, frame: int | None) -> NDArray:
    if get_suffix(path.name) not in ("jpg", "jpeg", "jfif"):
        return read_pixels(path, frame, window=True)
    with wrap_decoder_errors(path), open_image(path) as image:
        image.draft("L", (2 * THUMBNAIL_SIZE, 2 * THUMBNAIL_SIZE))
        return convert_pil_image(image)


@lru_cache(maxsize=2**18)
def _hash_file(path: Path, frame: int | None, file_version: tuple[int, int]) -> str | None:
    """`file_version` (size and modification time) only invalidates the cache."""
    return hash_pixels(_decode_reduced(path, frame))


def _hash_image(image: ImageRecord) -> str | None:
    if image.path is None or image.size_wh[0] * image.size_wh[1] > MAX_HASHED_PIXELS:
        return None
    try:
        file_stat = image.path.stat()
        return _hash_file(image.path, image.frame, (file_stat.st_size, file_stat.st_mtime_ns))
    except UserError, OSError:  # The code that needs the pixels reports the file.
        return None


def compute_perceptual_hashes(images: Sequence[ImageRecord]) -> list[str | None]:
    """Return each image's hash, or None if it has none. A process decodes each file once."""
    hashes = []
    with Progress("Hashing") as progress:
        for image_hash in map_in_threads(_hash_image, images, compute_decoder_thread_count(images)):
            hashes.append(image_hash)
            progress.update(len(hashes) / len(images))
    return hashes
