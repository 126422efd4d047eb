"""The image reader shared by training, evaluation and inference, and its table of codecs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, Protocol, cast

from numpy.typing import NDArray

from mmtiny.errors import UserError
from mmtiny.io.codecs.sidecars import has_raw_header
from mmtiny.io.codecs.signatures import (
    has_dicom_signature,
    has_image_sop_class,
    has_pillow_signature,
    read_prefix,
)
from mmtiny.structures.image import MAX_FRAMES, MAX_PIXELS, ImageMetadata, ImageRecord, get_file_version
from mmtiny.utils.concurrency import get_cpu_count

type DicomWindow = bool | tuple[float, float]
"""A center and width, or whether to apply the window in the DICOM header."""


class Decoder(Protocol):
    """The functions of a codec's module. See `read_pixels` for the parameters and the result."""

    def read_header(self, path: Path) -> ImageMetadata: ...

    def read_frame(
        self, path: Path, frame_index: int, bands: Sequence[int] | None, window: DicomWindow
    ) -> NDArray: ...


class Codec(NamedTuple):
    """How the files of a codec are recognized.

    Attributes:
        suffixes: Select the codec without opening the file.
        ambiguous_suffixes: Mark a file as an image, but its signature selects the codec.
        matches_signature: Tests the first bytes of a file with any other suffix.
    """

    suffixes: Sequence[str]
    ambiguous_suffixes: Sequence[str]
    matches_signature: Callable[[bytes], bool]


# Each key names a `Decoder` module in `mmtiny.io.codecs`. Signatures are tested in this order.
CODECS = {
    "dicom": Codec(("dcm", "dicom", "ima", "dic"), (), has_dicom_signature),
    "pillow": Codec(("jpg", "jpeg", "jfif", "png", "bmp", "webp"), (), has_pillow_signature),
    # GDAL is the fallback for all other formats.
    "tiff": Codec(
        ("tif", "tiff"),
        ("vrt", "jp2", "j2k", "ntf", "nitf", "img", "bil", "bip", "bsq", "gif", "pgm", "ppm", "pnm", "tga"),
        lambda _prefix: True,
    ),
}
CODEC_BY_SUFFIX = {
    suffix: name for name, codec in CODECS.items() for suffix in (*codec.suffixes, *codec.ambiguous_suffixes)
}
# Files with these suffixes are listed as images without being opened. A DICOM file may be a non-image object.
TRUSTED_SUFFIXES = frozenset(
    suffix for name, codec in CODECS.items() if name != "dicom" for suffix in codec.suffixes
)
# fmt: off
NON_IMAGE_SUFFIXES = frozenset({
    "txt", "xml", "json", "jsonl", "geojson", "csv", "tsv", "yaml", "yml", "md", "html", "py", "npy",
    "hdr", "prj", "aux", "ovr", "msk", "rrd", "wld", "tfw", "pgw", "jgw", "stx", "sta", "clr",
})
# Rasters share these suffixes with other data, so GDAL probes the file.
PROBED_SUFFIXES = frozenset({
    "dat", "asc", "grd", "gpkg", "mbtiles", "nc", "h5", "he5", "hdf5", "ers", "pix", "rst", "sdat",
    "hgt", "dem", "dt0", "dt1", "dt2", "cub", "lbl", "vic", "grb", "grb2", "grib2", "rsw", "kap", "kro",
    "bt", "ter", "hf2", "bag", "lan", "mpr", "jpf", "jpx", "j2c", "nsf", "gtiff", "geotiff", "cog", "btf",
})
# fmt: on

MAX_DECODER_THREADS = 8
# Decoding a larger image can take gigabytes of memory.
MAX_PARALLEL_DECODE_PIXELS = 50_000_000


def get_suffix(name: str) -> str:
    """The suffix of a file name, in lowercase and without the dot."""
    return name.rpartition(".")[2].lower() if "." in name else ""


def is_image(directory: Path, name: str) -> bool:
    """Whether a directory entry is an image. DICOM is recognized by content; non-image objects are excluded."""
    suffix = get_suffix(name)
    if suffix in TRUSTED_SUFFIXES:
        return True
    if suffix in NON_IMAGE_SUFFIXES:
        return False
    path = directory / name
    if name.upper() == "DICOMDIR" or not path.is_file():
        return suffix in CODEC_BY_SUFFIX
    try:
        prefix = read_prefix(path)
    except OSError:  # A possible image is listed, so that the error is reported when it is read.
        return suffix in CODEC_BY_SUFFIX or not suffix or suffix.isdecimal()
    if has_dicom_signature(prefix):
        return not is_non_image_dicom(path)
    if suffix in CODEC_BY_SUFFIX:
        return True
    if suffix not in PROBED_SUFFIXES and not has_raw_header(path):
        return False
    from mmtiny.io.codecs.local_rasters import is_raster

    return is_raster(path)


def is_non_image_dicom(path: Path) -> bool:
    """Whether `path` is a DICOM report, presentation state, segmentation, directory or similar object."""
    prefix = _try_read_prefix(path)
    if not has_dicom_signature(prefix) or has_image_sop_class(prefix):
        return False
    from mmtiny.io.codecs.dicom_file import is_non_image_object

    return is_non_image_object(path)


def select_codec(path: Path) -> str:
    """The key in `CODECS` of the codec that decodes `path`."""
    suffix = get_suffix(path.name)
    name = CODEC_BY_SUFFIX.get(suffix)
    if name and suffix in CODECS[name].suffixes:
        return name
    prefix = _try_read_prefix(path)
    return next(name for name, codec in CODECS.items() if codec.matches_signature(prefix))


def _try_read_prefix(path: Path) -> bytes:
    try:
        return read_prefix(path) if path.is_file() else b""
    except OSError:  # The decoder reports it.
        return b""


@cache
def _import_decoder(codec_name: str) -> Decoder:
    """Import on first use, as GDAL and pydicom are slow to load."""
    return cast(Decoder, import_module(f"mmtiny.io.codecs.{codec_name}"))


@contextmanager
def wrap_decoder_errors(path: Path) -> Iterator[None]:
    """Convert any exception in the block to a `UserError` that names `path`."""
    try:
        yield
    except UserError:
        raise
    except MemoryError as error:
        raise UserError(
            f"{path} needs more memory than is available. Split it, or convert it to a tiled TIFF."
        ) from error
    except Exception as error:  # Decoders raise many exception types for a corrupt file.
        reason = " ".join(str(error).split()).rstrip(".")
        raise UserError(
            f"{path} cannot be read as an image: {reason}. Replace the file or remove it."
        ) from error


def read_header(path: Path) -> ImageMetadata:
    """Read the metadata without decoding pixels, and enforce `MAX_PIXELS` and `MAX_FRAMES`."""
    with wrap_decoder_errors(path):
        metadata = _import_decoder(select_codec(path)).read_header(path)
    validate_pixel_count(path, metadata.size_wh)
    if metadata.frame_count > MAX_FRAMES:
        raise UserError(
            f"{path} has {metadata.frame_count:,} frames, over the limit of {MAX_FRAMES:,}. Split the file."
        )
    return metadata


@lru_cache(maxsize=8)
def _read_cached_header(path: Path, _version: object) -> ImageMetadata:
    """Counting the pages of a stack again for every frame would take quadratic time."""
    return read_header(path)


def read_pixels(
    path: Path, frame: int | None = None, bands: Sequence[int] | None = None, window: DicomWindow = False
) -> NDArray:
    """Decode an image to (H, W, bands) at its own bit depth: EXIF-oriented, RGB if in color, without alpha.

    Invalid pixels are masked in high-bit-depth data, and 0 in uint8 data.

    Args:
        frame: The zero-based frame index, required for a multi-frame file.
        bands: One-based band numbers in output order. None selects all.
        window: Only used for DICOM; see `MultiFrameDicom`.
    """
    with wrap_decoder_errors(path):
        metadata = read_header(path) if frame is None else _read_cached_header(path, get_file_version(path))
        validate_frame_index(path, frame, metadata)
        pixels = _import_decoder(select_codec(path)).read_frame(path, frame or 0, bands, window)
        validate_frame_size(frame or 0, pixels.shape[1::-1], metadata.size_wh)
    return pixels


def select_bands(pixels: NDArray, bands: Sequence[int] | None, source: object) -> NDArray:
    """The one-based `bands` of (H, W, bands) `pixels`, or all if None. `source` names the image in errors."""
    if bands is None:
        return pixels
    validate_bands(bands, pixels.shape[2], source)
    return pixels[..., [band - 1 for band in bands]]


def validate_bands(bands: Sequence[int], band_count: int, source: object) -> None:
    if not all(1 <= band <= band_count for band in bands):
        raise UserError(
            f"`bands` is {list(bands)}, but {source} has bands 1 to {band_count}. Select bands in that range."
        )


def validate_pixel_count(source: object, size_wh: tuple[int, int]) -> None:
    width, height = size_wh
    if width * height > MAX_PIXELS:
        raise UserError(
            f"{source} is {width}×{height}, over the limit of {MAX_PIXELS:,} pixels. Split it into tiles."
        )


def validate_frame_index(path: Path, frame: int | None, metadata: ImageMetadata) -> None:
    if frame is None and metadata.frame_count > 1:
        problem = "no frame index is specified"
    elif frame is not None and not 0 <= frame < metadata.frame_count:
        problem = f"frame {frame} is requested"
    else:
        return
    raise UserError(
        f"{path} has frames 0 to {metadata.frame_count - 1}, but {problem}. "
        f"Specify a frame as '{path.name}#0', or with a 'frame' key in COCO."
    )


def validate_frame_size(frame_index: int, size_wh: Sequence[int], expected_wh: tuple[int, int]) -> None:
    """Raise a ValueError for `wrap_decoder_errors` if a frame differs in size from the file's header."""
    if tuple(size_wh) != expected_wh:
        raise ValueError(
            f"frame {frame_index} is {size_wh[0]}×{size_wh[1]}, "
            f"but the size in the header is {expected_wh[0]}×{expected_wh[1]}"
        )


def compute_decoder_thread_count(images: Iterable[ImageRecord]) -> int:
    """The number of threads for decoding `images` in full; 0, for the calling thread, if any is very large."""
    if any(image.size_wh[0] * image.size_wh[1] > MAX_PARALLEL_DECODE_PIXELS for image in images):
        return 0
    return min(get_cpu_count(), MAX_DECODER_THREADS)
