"""Resolving the class names of an annotation set to the dataset's class list."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mmtiny.data.formats.base import AnnotationFormat
from mmtiny.data.layout.naming import normalize_name, tokenize_name
from mmtiny.data.options import DataOptions
from mmtiny.errors import format_truncated_list
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import ANY_CLASS, IgnoreType
from mmtiny.utils.diagnostics import DiagnosticCode

IGNORE_CLASS_NAMES = (
    "dontcare",
    "donotcare",
    "ignore",
    "ignored",
    "ignoreregion",
    "ignoredregion",
    "ignoredregions",
)


def resolve_classes(
    images: Sequence[ImageRecord], reader: AnnotationFormat, options: DataOptions, keep_unused: bool
) -> tuple[list[str], dict[int, str]]:
    """Convert ignore classes to ignore regions, and renumber the labels of `images` in place.

    Declared classes come first, then the others by name. Classes without boxes are dropped, unless `keep_unused`
    is set or `options.classes` names them.

    Returns:
        The class names, and the name of each class id that these annotations have or would have in YOLO format.
    """
    names = reader.classes.names
    declared_count = reader.classes.declared_count
    keys = [normalize_name(name) for name in names]
    ignored_keys = {normalize_name(name) for name in options.ignore_classes}
    requested_keys = {normalize_name(name) for name in options.classes or ()}
    if unknown_keys := ignored_keys - set(keys):
        example = format_truncated_list(sorted(unknown_keys))
        reader.diagnostics.add(DiagnosticCode.UNKNOWN_IGNORE_CLASS, example, len(unknown_keys))
    ignored_keys |= {
        key for key in keys if "".join(tokenize_name(key)) in IGNORE_CLASS_NAMES
    } - requested_keys

    undeclared_labels = sorted(
        range(declared_count, len(names)), key=lambda label: _get_sort_key(names[label])
    )
    class_labels = [
        label for label in [*range(declared_count), *undeclared_labels] if keys[label] not in ignored_keys
    ]
    labels_by_class_id = reader.labels_by_class_id or dict(enumerate(class_labels))
    yolo_ids = {int(class_id): names[label] for class_id, label in labels_by_class_id.items()}

    box_labels = np.concatenate([np.zeros(0, np.int64), *(image.objects.labels for image in images)])
    has_boxes = np.bincount(box_labels, minlength=len(names)) > 0
    kept_labels = [
        label for label in class_labels if has_boxes[label] or keep_unused or keys[label] in requested_keys
    ]
    mapping = np.full(len(names), ANY_CLASS)
    mapping[kept_labels] = np.arange(len(kept_labels))
    if not np.array_equal(mapping, np.arange(len(names))):
        for image in images:
            labels = mapping[image.objects.labels]
            ignore_types = np.where(
                labels == ANY_CLASS, np.int8(IgnoreType.REGION), image.objects.ignore_types
            )
            image.objects = replace(image.objects, labels=labels, ignore_types=ignore_types)
    return [names[label] for label in kept_labels], yolo_ids


def _get_sort_key(name: str) -> tuple[int, str]:
    """Text names sort alphabetically, followed by numeric names in numeric order."""
    return (int(name) if name.isdecimal() else -1), normalize_name(name)
