"""Image records and metadata, which are available without decoding pixels."""

from dataclasses import dataclass, field
from pathlib import Path

from mmtiny.structures.instances import Instances

MAX_PIXELS = 1_000_000_000
MAX_FRAMES = 100_000
Window = tuple[int, int, int, int]
"""Left, top, right and bottom, in integer pixels."""


@dataclass(slots=True)
class ImageRecord:
    """An image, or one frame of a multi-frame file, with its annotations.

    Attributes:
        name: The path relative to the dataset, with the suffix `#frame` for a frame. Unique within a split.
        path: None if the file is unresolved or missing.
        frame: The zero-based frame index.
        size_wh: After EXIF orientation. Until the metadata is read, the size that the annotation file declares.
        origin: The annotation file, for messages.
        source_id: The image id in a COCO file.
        dicom_id_hashes: Hashes of the DICOM patient, study and series identifiers.
    """

    name: str
    objects: Instances = field(default_factory=Instances)
    path: Path | None = None
    frame: int | None = None
    size_wh: tuple[int, int] = (0, 0)
    band_count: int = 0
    split: str | None = None
    origin: str = ""
    source_id: int | str | None = None
    dicom_id_hashes: dict[str, str] | None = None

    @property
    def file(self) -> Path:
        if self.path is None:
            raise FileNotFoundError(self.name)
        return self.path

    @property
    def file_name(self) -> str:
        """`name` without the `#frame` suffix."""
        return self.name if self.frame is None else self.name.removesuffix(f"#{self.frame}")


@dataclass(frozen=True, slots=True)
class ImageMetadata:
    """The properties that an image file's header declares.

    Attributes:
        size_wh: After EXIF orientation.
        band_count: Excludes alpha.
        orientation: The EXIF orientation; 1 means no rotation or flip.
        dicom_id_hashes: Hashes of the DICOM patient, study and series identifiers.
        burned_in_text: Whether the DICOM header declares burned-in annotation.
    """

    size_wh: tuple[int, int]
    band_count: int
    frame_count: int = 1
    orientation: int = 1
    dicom_id_hashes: dict[str, str] | None = None
    burned_in_text: bool = False


def get_file_version(path: Path) -> tuple[int, ...]:
    """A cache key that changes when the file is modified or replaced."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
