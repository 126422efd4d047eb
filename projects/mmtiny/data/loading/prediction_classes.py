"""Resolving the numeric class ids of predictions that come without class names.

Tools number classes in several ways. Where more than one fits the ids, the ground-truth boxes that the detections
overlap select among them. The ids are never permuted freely, which would correct a model's class errors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mmtiny.data.dataset import Dataset
from mmtiny.data.formats.yolo import Yolo
from mmtiny.data.layout.naming import build_label_lookup
from mmtiny.errors import UserError, format_truncated_list
from mmtiny.ops.boxes import box_iou
from mmtiny.structures.instances import IgnoreType, Instances

ClassMapping = dict[str, str]
"""Class names by the ids in a predictions file."""
UNUSED_CLASS = -1
MIN_IOU = 0.5
MAX_SAMPLES_PER_CLASS = 100
MIN_AGREEMENT = 2 / 3


@dataclass(frozen=True)
class ClassNumberings:
    """The possible mappings from class ids to names.

    Attributes:
        mappings: The candidates, most likely first.
        is_declared: Whether the file format specifies the first, so that only strong evidence overrides it.
    """

    mappings: list[ClassMapping]
    is_declared: bool


def list_index_mappings(dataset: Dataset, categories: ClassMapping, offset: int) -> list[ClassMapping]:
    """Mappings from `offset` plus a class index, for each class list that a tool may have trained on.

    Args:
        categories: The ground truth's COCO categories in id order; empty for other formats.
    """
    mappings = [{str(index + offset): name for index, name in dataset.yolo_ids.items()}]
    if dataset.format is Yolo:
        return mappings
    class_lists = [list(dataset.yolo_ids.values()), list(categories.values())]
    # Roboflow lists a supercategory without boxes first, and omits it from its YOLO export.
    class_lists += [names[1:] for names in class_lists if names and names[0] not in dataset.classes]
    class_lists.append(dataset.classes)
    class_lists += [sorted(names) for names in class_lists]
    mappings += [{str(index): name for index, name in enumerate(names, offset)} for names in class_lists]
    # Ultralytics' COCO converter writes category_id - 1 as the class index.
    mappings.append({str(int(key) - 1 + offset): name for key, name in categories.items() if key.isdecimal()})
    return mappings


def count_overlaps(
    ground_truth: Sequence[Instances], detections: Sequence[Instances], key_count: int, class_count: int
) -> NDArray:
    """(key_count, class_count) counts of sampled ground-truth boxes, by the label of their best detection.

    Detection labels index the file's class ids. Sampling is per class, so that rare classes are represented.
    """
    counts = np.zeros((key_count, class_count), np.int64)
    sample_counts = [0] * class_count
    for targets, predictions in zip(ground_truth, detections, strict=True):
        if predictions.scores is None or not len(predictions):
            continue
        for index in np.flatnonzero(targets.ignore_types != IgnoreType.REGION).tolist():
            label = targets.labels[index]
            if sample_counts[label] == MAX_SAMPLES_PER_CLASS:
                continue
            sample_counts[label] += 1
            box = targets.boxes[index : index + 1]
            ious = box_iou(box, predictions.boxes)
            if (matches := np.flatnonzero(ious >= MIN_IOU)).size:
                best_index = matches[np.argmax(ious[matches] * predictions.scores[matches])]
                counts[predictions.labels[best_index], label] += 1
    return counts


class ClassResolver:
    """Selects the mapping of the class ids `keys`, which the predictions at `path` use."""

    def __init__(self, path: Path, keys: Sequence[str], dataset: Dataset) -> None:
        self.path = path
        self.keys = keys
        self.dataset = dataset
        self.id_name = "class" if path.is_dir() else "category_id"
        self._find_label = build_label_lookup(dataset.classes)

    def get_labels(self, mapping: ClassMapping) -> NDArray:
        """The dataset's label for each key, or `UNUSED_CLASS` for a class without ground-truth boxes."""
        return np.array([self._find_label(mapping[key], UNUSED_CLASS) for key in self.keys], np.int64)

    def select_mapping(
        self, numberings: ClassNumberings, ground_truth: Sequence[Instances], detections: Sequence[Instances]
    ) -> ClassMapping:
        """Raises UserError if no mapping fits, or if the overlaps contradict the default and support no other."""
        preferred_mapping = numberings.mappings[0]
        valid_mappings = [mapping for mapping in numberings.mappings if mapping.keys() >= set(self.keys)]
        if not valid_mappings:
            raise self._build_unknown_id_error(preferred_mapping)
        default_mapping = valid_mappings[0]
        is_declared = numberings.is_declared and default_mapping is preferred_mapping
        if is_declared and all(
            mapping[key] == default_mapping[key] for mapping in valid_mappings for key in self.keys
        ):
            return default_mapping

        counts = count_overlaps(ground_truth, detections, len(self.keys), len(self.dataset.classes))
        best_mapping = max(valid_mappings, key=lambda mapping: self._count_agreements(mapping, counts).sum())
        agreements = self._count_agreements(best_mapping, counts)
        is_declared_invalid = numberings.is_declared and not is_declared
        if is_declared_invalid and agreements.sum() < max(MIN_AGREEMENT * counts.sum(), 1):
            raise self._build_unknown_id_error(preferred_mapping)
        if best_mapping is not default_mapping:
            is_different = self.get_labels(best_mapping) != self.get_labels(default_mapping)
            is_decisive = agreements[is_different].sum() >= MIN_AGREEMENT * counts[is_different].sum()
            if is_declared and not is_decisive:
                return default_mapping
            # A shift of one id alone cannot be distinguished from a model that confuses two classes.
            if not is_decisive or (is_declared and np.count_nonzero(agreements[is_different]) < 2):
                raise self._build_ambiguity_error(default_mapping, counts)
        if not is_declared and _has_better_permutation(counts, agreements):
            raise self._build_ambiguity_error(best_mapping, counts)
        return best_mapping

    def validate_names(
        self, mapping: ClassMapping, ground_truth: Sequence[Instances], detections: Sequence[Instances]
    ) -> None:
        """Raise UserError if `mapping` lacks the dataset's classes, or has one of them under another name."""
        classes = self.dataset.classes
        named_labels = {self._find_label(name, UNUSED_CLASS) for name in mapping.values()}
        if self.keys and classes and named_labels == {UNUSED_CLASS}:
            raise UserError(
                f"{self.path} has the classes {format_truncated_list(mapping.values())}, and "
                f"{self.dataset.root} has {format_truncated_list(classes)}. Evaluate it on the matching dataset."
            )
        missing_labels = set(range(len(classes))) - named_labels
        find_declared = build_label_lookup([*classes, *self.dataset.yolo_ids.values()])
        unknown_keys = {
            key for key, name in mapping.items() if find_declared(name, UNUSED_CLASS) == UNUSED_CLASS
        }
        # More unknown than missing classes indicates a model that was trained on other data.
        if not 0 < len(unknown_keys) <= len(missing_labels):
            return
        counts = count_overlaps(ground_truth, detections, len(self.keys), len(classes))
        for key, row in zip(self.keys, counts, strict=True):
            if key in unknown_keys and row.any() and row.argmax() in missing_labels:
                raise UserError(
                    f"{self.path} has the class {mapping[key]!r} where {self.dataset.root} has "
                    f"{classes[row.argmax()]!r}. Use the same name in both."
                )

    def _count_agreements(self, mapping: ClassMapping, counts: NDArray) -> NDArray:
        """For each key, its overlaps with the class that `mapping` assigns to it."""
        is_assigned = self.get_labels(mapping)[:, None] == np.arange(counts.shape[1])
        return (counts * is_assigned).sum(1)

    def _build_unknown_id_error(self, mapping: ClassMapping) -> UserError:
        unknown_ids = sorted(set(self.keys) - mapping.keys())
        return UserError(
            f"{self.path} has {self.id_name} {format_truncated_list(unknown_ids)}; "
            f"the classes are {mapping}. Correct it."
        )

    def _build_ambiguity_error(self, mapping: ClassMapping, counts: NDArray) -> UserError:
        conflicts = [
            f"{key} would be {mapping[key]} but overlaps {self.dataset.classes[row.argmax()]}"
            for key, row, label in zip(self.keys, counts, self.get_labels(mapping), strict=True)
            if row.any() and row.argmax() != label
        ]
        remedy = (
            "Add a classes.txt there with the model's class names, one per line in id order"
            if self.path.is_dir()
            else "Pass a COCO dataset file with images, categories and scored annotations, which names the classes"
        )
        return UserError(
            f"{self.path}: the {self.id_name} numbering is ambiguous: {format_truncated_list(conflicts)}. {remedy}."
        )


def _has_better_permutation(counts: NDArray, agreements: NDArray) -> bool:
    """Whether the overlaps indicate a class order other than the one that gave `agreements`."""
    if not counts.any():
        return False
    is_mutual_best = (counts == counts.max(0)) & (counts == counts.max(1, keepdims=True))
    permuted_count = (counts * is_mutual_best).max(1).sum()
    if permuted_count == counts.sum():
        return bool(permuted_count > agreements.sum())
    return bool(permuted_count >= max(2 * agreements.sum(), counts.sum() / 2))
