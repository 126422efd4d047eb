"""The tags and stored pixel values of a DICOM file, with or without a preamble."""

import hashlib
import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import pydicom
from numpy.typing import NDArray
from pydicom import uid
from pydicom.pixels import get_decoder, iter_pixels

from mmtiny.errors import UserError, build_missing_extra_error
from mmtiny.io.codecs.signatures import has_dicom_signature, read_prefix
from mmtiny.structures.image import MAX_FRAMES, ImageMetadata, get_file_version

ID_TAGS_BY_LEVEL = {
    "patient": ("PatientID", "PatientName", "StudyInstanceUID"),
    "study": ("StudyInstanceUID",),
    "series": ("SeriesInstanceUID",),
}
# No others are accessed, since pydicom quotes a malformed value in a warning.
GROUPED_TAGS = (
    *("WindowCenter", "WindowWidth", "VOILUTFunction", "VOILUTSequence", "RescaleSlope", "RescaleIntercept"),
    *("PixelSpacing", "ImagerPixelSpacing", "DistanceSourceToDetector", "DistanceSourceToIsocenter"),
    *("PixelIntensityRelationship", "PixelIntensityRelationshipSign"),
)
# These have pixel data, but it holds masks or doses.
DERIVED_MAP_CLASSES = (uid.SegmentationStorage, uid.RTDoseStorage)
# Up to this many frames, a truncated file is read up to its last complete frame.
MAX_UNVERIFIED_FRAMES = 1000
MAX_DEFLATE_RATIO = 1032
MIN_COMPRESSED_FRAME_BYTES = 64
CACHED_FILE_COUNT = 2


class DicomFile:
    """A parsed file, shared between threads and callers: do not modify `tags`.

    Attributes:
        tags: Without pixel data. The functional groups of an enhanced image's first frame are at the top level.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tags = tags = _read_dataset(path, stop_before_pixels=True)
        if not _is_image_dataset(tags):
            raise UserError(
                f"{path} is a DICOM object of class '{_get_sop_class(tags).name}', not an image. "
                "Pass an image file, or the directory of the study."
            )
        if "PhotometricInterpretation" not in tags:
            raise ValueError("it has no PhotometricInterpretation, and may be truncated")
        self.is_gray = tags.PhotometricInterpretation.startswith("MONOCHROME")
        self.frame_count = int(tags.get("NumberOfFrames") or 1)
        self._validate_frame_count()
        self.metadata = ImageMetadata(
            (tags.Columns, tags.Rows),
            1 if self.is_gray else 3,
            self.frame_count,
            dicom_id_hashes=_hash_identifiers(tags),
            burned_in_text=str(tags.get("BurnedInAnnotation")).strip().upper() == "YES",
        )
        for keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
            for element in _list_grouped_elements(tags, keyword, 0):
                if element.tag not in tags:
                    tags.add(element)
        self._dataset: pydicom.Dataset | None = None
        self._lock = threading.Lock()

    def get_frame_tags(self, frame_index: int) -> pydicom.Dataset:
        """`tags`, or a copy with the frame's own functional groups if those differ."""
        elements = _list_grouped_elements(self.tags, "PerFrameFunctionalGroupsSequence", frame_index)
        overrides = {element.tag: element for element in elements if element != self.tags.get(element.tag)}
        return pydicom.Dataset(dict(self.tags.items()) | overrides) if overrides else self.tags

    def decode_frames(self, indices: Sequence[int] | None) -> Iterator[NDArray]:
        """(H, W) or (H, W, 3) stored values of the frames with `indices`, or of all frames."""
        syntax = self.tags.file_meta.TransferSyntaxUID
        if not get_decoder(syntax).is_available:
            description = f"{self.path}, which is compressed as {syntax.name},"
            raise build_missing_extra_error(description, "dicom", "pylibjpeg pylibjpeg-libjpeg")
        if not syntax.is_deflated:
            return iter_pixels(self.path, indices=indices, transfer_syntax_uid=syntax)
        # A deflated stream is not seekable, so it is inflated once for all frames.
        with self._lock:
            if self._dataset is None:
                self._dataset = _read_dataset(self.path, stop_before_pixels=False)
        return iter_pixels(self._dataset, indices=indices)

    def _validate_frame_count(self) -> None:
        if not 1 <= self.frame_count <= MAX_FRAMES:
            raise ValueError(
                f"NumberOfFrames is {self.frame_count:,}, outside the limits of 1 to {MAX_FRAMES:,}"
            )
        if self.frame_count <= MAX_UNVERIFIED_FRAMES:
            return
        syntax = self.tags.file_meta.TransferSyntaxUID
        min_frame_bytes = self.tags.Rows * self.tags.Columns * self.tags.BitsAllocated / 8
        if syntax.is_deflated:
            min_frame_bytes /= MAX_DEFLATE_RATIO
        elif syntax.is_compressed:
            min_frame_bytes = MIN_COMPRESSED_FRAME_BYTES
        file_bytes = self.path.stat().st_size
        if self.frame_count * min_frame_bytes > file_bytes:
            raise ValueError(
                f"NumberOfFrames is {self.frame_count:,}, too many for a file of {file_bytes:,} bytes"
            )


def open_dicom_file(path: Path) -> DicomFile:
    """Cached, so that reading a file frame by frame takes linear time."""
    return _open_cached(path, get_file_version(path))


@lru_cache(maxsize=CACHED_FILE_COUNT)
def _open_cached(path: Path, _version: object) -> DicomFile:
    return DicomFile(path)


def is_non_image_object(path: Path) -> bool:
    """Whether a DICOM file is a report, presentation state, directory or the like. A corrupt file is not."""
    try:
        return not _is_image_dataset(_read_dataset(path, stop_before_pixels=True))
    except Exception:  # The error is reported when the file is read as an image.
        return False


def _read_dataset(path: Path, stop_before_pixels: bool) -> pydicom.FileDataset:
    if not has_dicom_signature(read_prefix(path)):
        raise ValueError("it is not a DICOM file")
    dataset = pydicom.dcmread(path, stop_before_pixels=stop_before_pixels, force=True)
    dataset.buffer = None  # The inflated copy of a deflated file.
    if not dataset.file_meta.get("TransferSyntaxUID"):
        is_implicit, is_little_endian = dataset.original_encoding
        explicit_syntax = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit_syntax
    return dataset


def _get_sop_class(tags: pydicom.FileDataset) -> uid.UID:
    return uid.UID(tags.file_meta.get("MediaStorageSOPClassUID") or tags.get("SOPClassUID") or "")


def _is_image_dataset(tags: pydicom.FileDataset) -> bool:
    sop_class = _get_sop_class(tags)
    if "PhotometricInterpretation" in tags:
        return sop_class not in DERIVED_MAP_CLASSES
    # An image that is truncated before its pixel description must be reported, not skipped.
    return not len(tags) or not sop_class or "Image Storage" in sop_class.name


def _hash_identifiers(tags: pydicom.Dataset) -> dict[str, str]:
    hashes = {}
    for level, keywords in ID_TAGS_BY_LEVEL.items():
        # Left as bytes, since pydicom would quote a malformed value in a warning.
        values = (getattr(tags.get_item(keyword), "value", None) or b"" for keyword in keywords)
        if identifier := next(filter(None, (value.strip(b" \0") for value in values)), None):
            hashes[level] = hashlib.sha256(identifier).hexdigest()
    return hashes


def _list_grouped_elements(tags: pydicom.Dataset, keyword: str, index: int) -> list[pydicom.DataElement]:
    """The `GROUPED_TAGS` in item `index` of the functional groups sequence `keyword`."""
    items = tags.get(keyword) or []
    if index >= len(items):
        return []
    macros = [group.value[0] for group in items[index] if group.VR == "SQ" and group.value]
    return [macro[name] for macro in macros for name in GROUPED_TAGS if name in macro]
