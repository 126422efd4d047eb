"""The in-memory dataset: image records by split, with class names and diagnostics."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from mmtiny.data.layout.naming import build_label_lookup, normalize_name
from mmtiny.errors import UserError, format_truncated_list
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.ops.boxes import compute_box_sizes
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import ANY_CLASS, IgnoreType
from mmtiny.utils.diagnostics import DiagnosticCode, Diagnostics

if TYPE_CHECKING:
    from mmtiny.data.formats.base import AnnotationFormat

UNSPLIT = "all"
DROPPED_LABEL = -2
MAX_LISTED_CLASSES = 20


@dataclass
class Dataset:
    """Annotated images, without their pixels.

    Attributes:
        format: The annotation format, or None if there are no annotations.
        source: A description of the annotations that were read, for messages.
        classes: The class names that labels index.
        splits: Images by "train", "val" and "test", or all of them under `UNSPLIT`.
        missing_images: Annotated images whose files were not found.
        category_ids: For each split, class names by their IDs in its COCO file.
        yolo_ids: Class names by their IDs in the YOLO annotations, or in those that `data convert` would write.
        pair: The path substrings that distinguish the RGB and infrared images of a pair.
        overhead: Whether the annotation format implies nadir images.
        group_by: The grouping for splits; see `DataOptions`.
        listed_image_count: The number of images in the annotations, before any is omitted.
        listed_box_count: The same for boxes.
        has_managed_splits: Whether `splits` come from a splits file, an official fold or mmtiny's own splitting,
            rather than from the dataset's layout.
        leaks: For each split that has been checked, the names of its leaked images by kind of evidence.
            It is empty in a copy made by `replace`, whose splits may differ.
    """

    root: Path
    format: type[AnnotationFormat] | None
    source: str
    classes: list[str]
    splits: dict[str, list[ImageRecord]]
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    missing_images: list[ImageRecord] = field(default_factory=list)
    category_ids: dict[str | None, dict[str, str]] = field(default_factory=dict)
    yolo_ids: dict[int, str] = field(default_factory=dict)
    pair: tuple[str, str] | None = None
    overhead: bool = False
    group_by: str | None = None
    listed_image_count: int = 0
    listed_box_count: int = 0
    has_managed_splits: bool = False
    leaks: dict[str, dict[str, set[str]]] = field(default_factory=dict, init=False)

    def __iter__(self) -> Iterator[ImageRecord]:
        return (image for images in self.splits.values() for image in images)

    def get_split(self, name: str) -> list[ImageRecord]:
        """Return the images of a split, or all images for `UNSPLIT`."""
        if name == UNSPLIT:
            return list(self)
        if name not in self.splits:
            raise UserError(
                f"{self.root} has no '{name}' split. Choose from {', '.join(self.splits)} with `split`."
            )
        return self.splits[name]

    def get_training_images(self) -> list[ImageRecord]:
        """Return the train split, or all images if there is none."""
        return self.splits.get("train") or list(self)

    def remap_classes(self, names: Sequence[str], skip_classes: Collection[str] = ()) -> Self:
        """Return a copy whose labels index `names`.

        The boxes of a class that is not in `names` are dropped if it is in `skip_classes`, and are an error otherwise.
        """
        find_label = build_label_lookup(names)
        new_labels = [find_label(name, DROPPED_LABEL) for name in self.classes]
        box_counts = count_boxes(list(self), len(self.classes))
        dropped_counts = {
            name: count
            for name, count, label in zip(self.classes, box_counts, new_labels, strict=False)
            if label == DROPPED_LABEL
        }
        skipped_names = {normalize_name(name) for name in skip_classes}
        unknown_names = [
            name
            for name, count in dropped_counts.items()
            if count and normalize_name(name) not in skipped_names
        ]
        if unknown_names:
            raise UserError(
                f"{self.root} has boxes of {format_truncated_list(unknown_names, MAX_LISTED_CLASSES)}, and the "
                f"model's classes are {format_truncated_list(names, MAX_LISTED_CLASSES)}. "
                "Rename them, or list them in dataset.skip_classes to count them as background."
            )
        for name, count in dropped_counts.items():
            self.diagnostics.add(DiagnosticCode.SKIPPED_CLASS, name, count)
        label_mapping = np.array([*new_labels, ANY_CLASS])  # ANY_CLASS is -1, so it maps to itself.

        def remap_image(image: ImageRecord) -> ImageRecord:
            instances = replace(image.objects, labels=label_mapping[image.objects.labels])
            if dropped_counts:
                instances = instances[instances.labels != DROPPED_LABEL]
            return replace(image, objects=instances)

        splits = {split: [remap_image(image) for image in images] for split, images in self.splits.items()}
        return replace(self, classes=list(names), splits=splits)

    def find_band_conflicts(self) -> dict[int, str]:
        """Return an image name for each band count if the counts are incompatible. Gray and RGB are compatible."""
        examples = {image.band_count: image.name for image in self}
        return examples if len(examples) > 1 and examples.keys() != {1, 3} else {}

    def report_missing_classes(self, split: str) -> None:
        """Add a diagnostic for each class that has no box in `split`."""
        box_counts = count_boxes(self.get_split(split), len(self.classes))
        for name, count in zip(self.classes, box_counts, strict=True):
            if not count:
                self.diagnostics.add(DiagnosticCode.CLASS_MISSING_FROM_SPLIT, name, split=split)

    def format_summary(self) -> list[str]:
        """Return log lines with the source, split sizes, classes and diagnostics."""
        split_summaries = (
            f"{name} {len(images)} images, {count_boxes(images, len(self.classes)).sum()} boxes"
            for name, images in self.splits.items()
        )
        return [
            f"Data: {self.root}: {self.source}",
            f"  {'; '.join(split_summaries)}",
            f"  classes: {format_truncated_list(self.classes, MAX_LISTED_CLASSES)}",
            *(f"  {line}" for line in self.diagnostics.format_lines()),
        ]


def count_boxes(images: Sequence[ImageRecord], class_count: int) -> np.ndarray:
    """Return the (class_count,) box counts, including difficult boxes and excluding ignore regions."""
    labels = np.concatenate([np.zeros(0, np.int64), *(image.objects.labels for image in images)])
    ignore_types = np.concatenate([np.zeros(0, np.int8), *(image.objects.ignore_types for image in images)])
    return np.bincount(labels[ignore_types != IgnoreType.REGION], minlength=class_count)


def compute_input_box_sizes(images: Sequence[ImageRecord], preprocess: PreprocessConfig) -> np.ndarray:
    """Return the (N, 2) width and height, in input pixels, of all boxes except ignore regions."""
    sizes_wh = [np.zeros((0, 2))]
    for image in images:
        boxes = image.objects.boxes[image.objects.ignore_types != IgnoreType.REGION]
        sizes_wh.append(compute_box_sizes(boxes) * preprocess.compute_scale_xy(image.size_wh))
    return np.concatenate(sizes_wh)


def validate_output_outside_dataset(output: Path, root: Path) -> None:
    if output.resolve().is_relative_to(root.resolve()):
        raise UserError(
            f"{output} is inside the dataset {root}, which is never written to. Choose a path outside it."
        )
