"""The base classes and helpers of annotation writers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, ClassVar

from numpy.typing import NDArray

from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import ANY_CLASS, IgnoreType
from mmtiny.utils.diagnostics import DiagnosticCode, Diagnostics
from mmtiny.utils.outputs import write_output

if TYPE_CHECKING:
    from mmtiny.io.pixel_size import PixelSize

IGNORE_CLASS_NAME = "DontCare"
DECIMALS = 3
SCORE_DECIMALS = 6


class AnnotationWriter(ABC):
    """Writes annotations below `root`. What the format cannot represent is counted in `diagnostics`.

    Attributes:
        image_directory: The directory of a split's images, relative to `root`. May contain `{split}`.
        requires_val_split: The format's tools cannot read a dataset without a val split.
    """

    image_directory: ClassVar[str] = "images/{split}"
    requires_val_split: ClassVar[bool] = False

    def __init__(self, root: Path, classes: Sequence[str], diagnostics: Diagnostics) -> None:
        self.root = root
        self.classes = classes
        self.diagnostics = diagnostics

    @property
    def has_shared_image_directory(self) -> bool:
        """Whether all splits share one directory, so that file stems must be unique across splits."""
        return "{split}" not in self.image_directory

    def get_image_directory(self, split: str) -> Path:
        return self.root / self.image_directory.format(split=split)

    @abstractmethod
    def write_split(
        self, split: str, images: Sequence[ImageRecord], pixel_sizes: Mapping[str, PixelSize]
    ) -> None:
        """Write the annotations of `images`, whose files exist. `pixel_sizes` is keyed by image name."""

    def write_metadata(self, splits: Sequence[str]) -> None:
        """Write the dataset-level files after the last split: by default, the class list."""
        write_class_names(self.root, self.classes)


class PerImageWriter(AnnotationWriter):
    """Writes one text file per image, for datasets and for predictions.

    Attributes:
        annotation_path: The file of one image, relative to `root`. Contains `{stem}`, and may contain `{split}`.
    """

    annotation_path: ClassVar[str]

    @classmethod
    def get_suffix(cls) -> str:
        """The suffix of the annotation files, with its dot."""
        return PurePosixPath(cls.annotation_path).suffix

    @abstractmethod
    def format_image(self, image: ImageRecord) -> str:
        """The content of the image's file. `image.objects` has scores if it holds predictions."""

    def format_header(self, pixel_size: PixelSize | None) -> str:
        """The text that precedes the objects in a dataset's files."""
        return ""

    def write_split(
        self, split: str, images: Sequence[ImageRecord], pixel_sizes: Mapping[str, PixelSize]
    ) -> None:
        for image in images:
            text = self.format_header(pixel_sizes.get(image.name)) + self.format_image(image)
            write_text_file(self.root / self.annotation_path.format(split=split, stem=image.file.stem), text)

    def write_predictions(self, images: Iterable[tuple[str, ImageRecord]]) -> None:
        """Write classes.txt and one file for each (stem, image) directly in `root`."""
        self.root.mkdir(exist_ok=True)
        write_class_names(self.root, self.classes)
        suffix = self.get_suffix()
        for stem, image in images:
            write_output(self.root / f"{stem}{suffix}", self.format_image(image))

    def encode_name_and_flag(
        self, image: ImageRecord, label: int, ignore_type: int, names: Sequence[str]
    ) -> tuple[str, str]:
        """The class name and the difficult flag, for formats in which only these can mark an ignored object."""
        is_crowd = ignore_type == IgnoreType.REGION and label != ANY_CLASS
        self.diagnostics.add(DiagnosticCode.CROWD_AS_DIFFICULT, image.name, is_crowd)
        name = IGNORE_CLASS_NAME if label == ANY_CLASS else names[label]
        return name, "0" if ignore_type == IgnoreType.NONE else "1"


def iterate_instances(
    image: ImageRecord,
) -> Iterator[tuple[list[float], int, int, float | None, NDArray | None]]:
    """For each object: its rounded xyxy box, label, ignore type, score or None, and (P, 2) polygon or None."""
    instances = image.objects
    missing_values = [None] * len(instances)
    return zip(
        instances.boxes.round(DECIMALS).tolist(),
        instances.labels.tolist(),
        instances.ignore_types.tolist(),
        missing_values if instances.scores is None else instances.scores.tolist(),
        instances.outlines or missing_values,
        strict=True,
    )


def format_number(value: float, decimals: int = DECIMALS) -> str:
    """Fixed-point notation without trailing zeros."""
    return f"{value:.{decimals}f}".rstrip("0").rstrip(".")


def join_lines(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def write_text_file(path: Path, text: str) -> None:
    """Write a file in a staging directory, where the write need not be atomic."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def write_class_names(directory: Path, classes: Sequence[str]) -> None:
    write_output(directory / "classes.txt", join_lines(" ".join(name.split()) for name in classes))
