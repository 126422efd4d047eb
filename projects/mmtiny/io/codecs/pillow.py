"""The Pillow codec: JPEG, PNG, BMP and WebP."""

import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps

from mmtiny.io.image_reader import DicomWindow, select_bands
from mmtiny.io.intensity import mask_pixels
from mmtiny.structures.image import MAX_PIXELS, ImageMetadata

PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "WEBP")
# EXIF orientations. The flips apply after the transposition.
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
X_FLIPPED_ORIENTATIONS = (2, 3, 6, 7)
Y_FLIPPED_ORIENTATIONS = (3, 4, 7, 8)


class _PixelLimitOverride:
    """Raises the process-wide `Image.MAX_IMAGE_PIXELS` to `MAX_PIXELS` while any thread is in the context."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active_count = 0
        self._original_limit: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._active_count:
                self._original_limit = Image.MAX_IMAGE_PIXELS
                if self._original_limit is not None:
                    Image.MAX_IMAGE_PIXELS = max(self._original_limit, MAX_PIXELS)
            self._active_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._active_count -= 1
            if not self._active_count:
                Image.MAX_IMAGE_PIXELS = self._original_limit


_PIXEL_LIMIT_OVERRIDE = _PixelLimitOverride()


def open_image(path: Path) -> ImageFile.ImageFile:
    """`Image.open` for `PILLOW_FORMATS`, without Pillow's default pixel limit, which aerial images exceed."""
    with _PIXEL_LIMIT_OVERRIDE:
        return Image.open(path, formats=PILLOW_FORMATS)


def read_header(path: Path) -> ImageMetadata:
    with open_image(path) as image:
        orientation = _get_orientation(image)
        width, height = image.size
        size_wh = (height, width) if orientation in TRANSPOSED_ORIENTATIONS else (width, height)
        return ImageMetadata(size_wh, _count_bands(image), orientation=orientation)


def read_frame(path: Path, frame_index: int, bands: Sequence[int] | None, window: DicomWindow) -> NDArray:
    """Decode the only frame; `frame_index` and `window` do not apply."""
    with open_image(path) as image:
        if image.format == "PNG" and image.tile[0][3] in ("RGB;16B", "RGBA;16B", "LA;16B"):
            pixels = _read_16_bit_png(path, has_alpha=image.mode != "RGB")
        else:
            pixels = convert_pil_image(image)
    return select_bands(pixels, bands, path)


def convert_pil_image(image: Image.Image) -> NDArray:
    """(H, W, 1 or 3) pixels with the EXIF orientation applied. Transparent pixels are masked, or 0 in uint8."""
    if _get_orientation(image) > 1:
        image = ImageOps.exif_transpose(image)
    mode = "L" if _count_bands(image) == 1 else "RGB"
    needs_conversion = image.mode != mode and not image.mode.startswith(("I", "F"))
    pixels = np.atleast_3d(np.asarray(image.convert(mode) if needs_conversion else image))
    if image.mode in ("RGBA", "LA", "PA"):
        return _mask_transparent_pixels(pixels, np.asarray(image.getchannel("A")))
    if image.mode.startswith("I") and "transparency" in image.info:
        return mask_pixels(pixels, pixels == image.info["transparency"])
    return pixels


def build_orientation_affine(orientation: int, size_wh: tuple[int, int]) -> NDArray:
    """The (2, 3) transform from stored pixels to the EXIF-oriented image, whose size is `size_wh`."""
    affine = np.eye(2, 3)[::-1].copy() if orientation in TRANSPOSED_ORIENTATIONS else np.eye(2, 3)
    for axis, flipped_orientations in enumerate([X_FLIPPED_ORIENTATIONS, Y_FLIPPED_ORIENTATIONS]):
        if orientation in flipped_orientations:
            affine[axis] = -affine[axis] + (0, 0, size_wh[axis])
    return affine


def _count_bands(image: Image.Image) -> int:
    return 1 if image.mode != "P" and Image.getmodebase(image.mode) == "L" else 3


def _get_orientation(image: Image.Image) -> int:
    # `getexif` would decode a PNG that has no EXIF block before its pixel data.
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in image.info else 1
    return int(orientation) if orientation in range(1, 9) else 1


def _read_16_bit_png(path: Path, has_alpha: bool) -> NDArray:
    import cv2  # Pillow would keep only the high byte.

    content = np.fromfile(path, np.uint8)
    color_flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR
    decoded = cv2.imdecode(content, cv2.IMREAD_UNCHANGED if has_alpha else color_flags)
    if decoded is None:
        raise ValueError("its PNG data is corrupt")
    if not has_alpha:
        return decoded[..., ::-1]
    # IMREAD_UNCHANGED ignores the EXIF orientation.
    with open_image(path) as image:
        orientation = _get_orientation(image)
    if orientation in TRANSPOSED_ORIENTATIONS:
        decoded = decoded.swapaxes(0, 1)
    if orientation in X_FLIPPED_ORIENTATIONS:
        decoded = decoded[:, ::-1]
    if orientation in Y_FLIPPED_ORIENTATIONS:
        decoded = decoded[::-1]
    return _mask_transparent_pixels(decoded[..., 2::-1], decoded[..., 3])


def _mask_transparent_pixels(pixels: NDArray, alpha: NDArray) -> NDArray:
    """An alpha channel that is 0 everywhere is unused padding, not a mask."""
    return mask_pixels(pixels, alpha == 0) if alpha.any() else pixels
