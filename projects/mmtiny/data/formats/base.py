"""The base classes and helpers of annotation readers."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from enum import IntEnum
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from mmtiny.data.formats.base_writer import AnnotationWriter
from mmtiny.data.formats.text_rows import CLASS_FILES, read_class_names, read_head
from mmtiny.data.layout.directory_index import DirectoryIndex
from mmtiny.data.layout.naming import get_image_key, normalize_name
from mmtiny.errors import UserError
from mmtiny.io.image_reader import get_suffix
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import IgnoreType, Instances
from mmtiny.utils.diagnostics import Diagnostics

MAX_BOXES_PER_IMAGE = 200_000
MAX_PROBED_FILES = 200
"""The number of files per directory that are opened to detect dataset-level annotation files."""


class FormatPriority(IntEnum):
    """Ranks the annotation sets of a dataset. The lowest value is read by default."""

    DEFAULT = 0
    ORIENTED = 1
    LOW_RESOLUTION = 2
    """VEDAI at 512 px."""
    OTHER_TASK = 3
    """Captions and keypoints."""
    UNSUPPORTED = 4
    UNRECOGNIZED = 5


def sanitize_class_name(name: str) -> str:
    """Normalize to NFC, and remove control characters, ANSI color codes and redundant whitespace."""
    name = unicodedata.normalize("NFC", name)
    return " ".join(re.sub(r"\x1b\[[\d;]*m|[\x00-\x1f\x7f]", " ", name).split())


class ClassTable:
    """Class names in order of first occurrence. Names that differ only in case are one class.

    Attributes:
        names: Indexed by label.
        declared_count: The length of `names` after the last `declare`.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self.declared_count = 0
        self._labels_by_name: dict[str, int] = {}
        self._labels_by_normalized_name: dict[str, int] = {}

    def get_label(self, name: str) -> int:
        """The index of `name` in `names`. A new name is appended."""
        if name not in self._labels_by_name:
            sanitized_name = sanitize_class_name(name)
            label = self._labels_by_normalized_name.get(normalize_name(sanitized_name))
            self._labels_by_name[name] = self._append_name(sanitized_name) if label is None else label
        return self._labels_by_name[name]

    def declare(self, names: Iterable[str]) -> list[int]:
        """Add a file's class list and return its labels. If it lists both "A" and "a", they are two classes."""
        names = [sanitize_class_name(name) for name in names]
        declared_names = set(names)
        for name in names:
            label = self._labels_by_normalized_name.get(normalize_name(name))
            has_case_variant = label is not None and self.names[label] in declared_names
            if has_case_variant and name not in self._labels_by_name:
                self._labels_by_name[name] = self._append_name(name)
            self.get_label(name)
        self.declared_count = len(self.names)
        return [self.get_label(name) for name in names]

    def _append_name(self, name: str) -> int:
        label = len(self.names)
        self.names.append(name)
        self._labels_by_normalized_name.setdefault(normalize_name(name), label)
        return label


class AnnotationFormat(ABC):
    """An annotation format. The class identifies the format, and an instance reads one annotation set.

    Attributes:
        title: The name in messages and reports.
        suffix: The file suffix, in lowercase and without the dot.
        writer: The class that writes this format, if any.
        per_image: Each file annotates the image with the same name. Otherwise a file lists its images.
        is_supported: False for a format that is only recognized, in order to reject it by name.
        has_size_fields: A box is stored with its width and height instead of two corners.
        is_normalized: Coordinates are fractions of the image size instead of pixels.
        has_reliable_sizes: A declared image size that differs from the actual one is an error.
        omits_empty_files: An image without an annotation file is a negative instead of unannotated.
        has_official_folds: `assign_splits` accepts a fold number.
        pair: The path parts that distinguish color from infrared images.
        overhead: The format belongs to a dataset of nadir images.
        allows_scores: The files are predictions that `dataset.labels` selected.
        category_ids: COCO only: for each split, the class names by category id.
        labels_by_class_id: YOLO only: the index in `classes` of each class id.
    """

    title: ClassVar[str]
    suffix: ClassVar[str]
    writer: ClassVar[type[AnnotationWriter] | None] = None
    per_image: ClassVar[bool] = True
    is_supported: ClassVar[bool] = True
    has_size_fields: ClassVar[bool] = False
    is_normalized: ClassVar[bool] = False
    has_reliable_sizes: ClassVar[bool] = True
    omits_empty_files: ClassVar[bool] = False
    has_official_folds: ClassVar[bool] = False
    pair: ClassVar[tuple[str, str] | None] = None
    overhead: ClassVar[bool] = False

    def __init__(self, directory: DirectoryIndex, diagnostics: Diagnostics, load_polygons: bool) -> None:
        self.directory = directory
        self.diagnostics = diagnostics
        self.load_polygons = load_polygons
        self.classes = ClassTable()
        self.allows_scores = False
        self.category_ids: dict[str | None, dict[str, str]] = {}
        self.labels_by_class_id: dict[float, int] = {}

    @classmethod
    @abstractmethod
    def matches_file(cls, path: Path, head: bytes) -> bool:
        """Whether the file at `path`, which has `suffix` and starts with `head`, is in this format."""

    @classmethod
    def filter_matching_files(cls, directory: Path, names: Sequence[str]) -> list[str]:
        """The `names` in `directory` that are in this format. Called only if `per_image` is False."""
        paths = [directory / name for name in names if get_suffix(name) == cls.suffix]
        return [path.name for path in paths[:MAX_PROBED_FILES] if cls.matches_file(path, read_head(path))]

    @classmethod
    def get_priority(cls, path: Path, head: bytes) -> FormatPriority:
        """The priority of the annotation set that contains this matching file."""
        return FormatPriority.DEFAULT

    def get_image_name(self, path: Path) -> str:
        """The name of the image that a per-image file annotates. It needs no suffix."""
        return path.stem

    @staticmethod
    def get_image_key(name: str) -> str:
        """The key on which an annotation's image name and an image's file name are matched."""
        return get_image_key(name)

    @abstractmethod
    def read(self, path: Path) -> list[ImageRecord]:
        """Parse one file. The records have the image names that it gives, and labels that index `classes`."""

    def assign_splits(self, images: Sequence[ImageRecord], seed: int, fold: int | None) -> bool:
        """Set each image's `split` by the format's own rules. Returns False if it has none."""
        return False


class NamedClassesFormat(AnnotationFormat):
    """A format in which each object has a class name. A class list file only sets the class order."""

    def __init__(self, directory: DirectoryIndex, diagnostics: Diagnostics, load_polygons: bool) -> None:
        super().__init__(directory, diagnostics, load_polygons)
        if class_files := directory.find_files(*CLASS_FILES):
            self.classes.declare(read_class_names(class_files[0], strict=False))


class InstancesBuilder:
    """Collects the objects of one image from the annotation file at `path`."""

    def __init__(self, path: Path, load_polygons: bool) -> None:
        self.path = path
        self.load_polygons = load_polygons
        self.boxes: list[Sequence[float]] = []
        self.labels: list[int] = []
        self.ignore_types: list[int] = []
        self.polygons: list[NDArray | None] = []
        self.areas: list[float] = []

    def add_box(
        self,
        box: Sequence[float],
        label: int,
        ignore_type: int = IgnoreType.NONE,
        polygon: Sequence[float] = (),
    ) -> None:
        """`box` is xyxy, and `polygon` is flat x, y pairs."""
        if len(self.boxes) == MAX_BOXES_PER_IMAGE:
            raise UserError(
                f"{self.path} has over {MAX_BOXES_PER_IMAGE:,} boxes for one image, which is the limit. "
                "Split the image into tiles."
            )
        self.boxes.append(box)
        self.labels.append(label)
        self.ignore_types.append(ignore_type)
        if self.load_polygons:
            self.polygons.append(np.array(polygon, np.float64).reshape(-1, 2) if polygon else None)

    def add_polygon(self, polygon: Sequence[float], label: int, ignore_type: int = IgnoreType.NONE) -> None:
        """`polygon` is flat x, y pairs."""
        self.add_box(polygon_to_xyxy(polygon), label, ignore_type, polygon)

    def build(self) -> Instances:
        return Instances(
            np.array(self.boxes, np.float64).reshape(-1, 4),
            np.array(self.labels, np.int64),
            np.array(self.ignore_types, np.int8),
            outlines=self.polygons or None,
            areas=np.array(self.areas) if self.areas else None,
        )


def polygon_to_xyxy(polygon: Sequence[float]) -> tuple[float, float, float, float]:
    """The bounding box of flat x, y pairs."""
    x_values = polygon[::2]
    y_values = polygon[1::2]
    return min(x_values), min(y_values), max(x_values), max(y_values)


def is_polygon(values: Sequence[object]) -> bool:
    """Whether `values` has the length of three or more x, y pairs."""
    return len(values) >= 6 and len(values) % 2 == 0
