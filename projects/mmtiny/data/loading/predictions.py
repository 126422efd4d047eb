"""Matching predictions from any tool to a dataset's images and classes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mmtiny.data.dataset import UNSPLIT, Dataset
from mmtiny.data.formats.scores import MAX_LOSSLESS_SCORE_THRESHOLD
from mmtiny.data.loading.prediction_classes import (
    UNUSED_CLASS,
    ClassNumberings,
    ClassResolver,
    count_overlaps,
)
from mmtiny.data.loading.prediction_images import ImageLookup
from mmtiny.data.loading.sanitization import sanitize_boxes
from mmtiny.errors import UserError, format_truncated_list
from mmtiny.structures.detection_array import BOX_COLUMNS, LABEL_COLUMN, SCORE_COLUMN, get_quads, is_oriented
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import Instances
from mmtiny.utils.diagnostics import DiagnosticCode

ImageMapping = dict[str, tuple[str, list[ImageRecord]]]
"""For each image key of the predictions: its name for messages, and the images that it can denote."""


class Predictions(ABC):
    """The content of a predictions file or directory.

    Attributes:
        detections: A detection array (see `structures.detection_array`) whose labels index `class_keys`.
        image_indices: For each detection, an index into `image_keys`.
        image_keys: The distinct image ids or names.
        class_keys: The distinct class ids.
        is_normalized: Whether coordinates are fractions of the image size instead of pixels.
        info: The metadata that `mmtiny predict` stores.
        unlabeled_frame_detections: After `match_dataset`, the unannotated frames of the split's multi-frame files,
            with their detections as `objects`.
    """

    detections: NDArray
    image_indices: NDArray
    image_keys: list[str]
    class_keys: list[str]
    is_normalized = False

    def __init__(self, path: Path) -> None:
        self.path = path
        self.info: dict[str, object] = {}
        self.unlabeled_frame_detections: list[ImageRecord] = []

    @abstractmethod
    def list_image_mappings(self, lookup: ImageLookup) -> list[ImageMapping]:
        """The possible interpretations of `image_keys`, most likely first."""

    @abstractmethod
    def list_class_numberings(self, dataset: Dataset, split: str) -> ClassNumberings:
        """The possible interpretations of `class_keys`."""

    @property
    def oriented(self) -> bool:
        return is_oriented(self.detections)

    def match_dataset(
        self, dataset: Dataset, split: str, keep_raw_annotations: bool = False
    ) -> tuple[list[ImageRecord], list[Instances]]:
        """The images to evaluate and the detections of each.

        Evaluation needs no pixels, so images with missing files are included if the predictions name any of them,
        or if all files are missing. With `keep_raw_annotations`, their boxes are not sanitized.
        """
        diagnostics = dataset.diagnostics
        images = dataset.get_split(split) if dataset.splits else []
        missing_images = [image for image in dataset.missing_images if split in (image.split, UNSPLIT)]
        images_by_key = self._resolve_images([*images, *missing_images], dataset, split)
        if not images or any(image.path is None for image in images_by_key.values()):
            images = [*images, *missing_images]
            diagnostics.remove_code(DiagnosticCode.MISSING_IMAGE)
            if not keep_raw_annotations:
                for image in missing_images:
                    sanitize_boxes(image, diagnostics)
        predicted_ids = set(map(id, images_by_key.values()))
        for image in images:
            if id(image) not in predicted_ids:
                diagnostics.add(DiagnosticCode.IMAGE_WITHOUT_PREDICTIONS, image.name)
        score_threshold = self.info.get("score_threshold")
        if isinstance(score_threshold, float) and score_threshold > MAX_LOSSLESS_SCORE_THRESHOLD:
            diagnostics.add(
                DiagnosticCode.THRESHOLDED_PREDICTIONS, self.path.name, score_threshold=score_threshold
            )

        annotated_ids = set(map(id, images))
        unannotated_frames = [image for image in images_by_key.values() if id(image) not in annotated_ids]
        diagnostics.add(DiagnosticCode.UNANNOTATED_FRAME, count=len(unannotated_frames))
        detections = self._group_by_image([*images, *unannotated_frames], images_by_key)
        labels = self._resolve_labels(dataset, split, images, detections[: len(images)])
        unused_count = (labels[self.detections[:, LABEL_COLUMN].astype(np.int64)] == UNUSED_CLASS).sum()
        diagnostics.add(DiagnosticCode.UNANNOTATED_CLASS, self.path.name, unused_count)
        detections = [replace(instances, labels=labels[instances.labels]) for instances in detections]
        if unused_count:
            detections = [instances[instances.labels != UNUSED_CLASS] for instances in detections]
        self.unlabeled_frame_detections = [
            replace(image, objects=instances)
            for image, instances in zip(unannotated_frames, detections[len(images) :], strict=True)
        ]
        return images, detections[: len(images)]

    def _group_by_image(
        self, images: Sequence[ImageRecord], images_by_key: dict[str, ImageRecord]
    ) -> list[Instances]:
        """The detections of each of `images`, with labels that index `class_keys`."""
        indices_by_id = {id(image): index for index, image in enumerate(images)}
        indices_by_key = np.array(
            [indices_by_id[id(images_by_key[key])] for key in self.image_keys], np.int64
        )
        image_indices = indices_by_key[self.image_indices]
        order = np.argsort(image_indices, kind="stable")
        groups = np.split(order, np.searchsorted(image_indices[order], np.arange(1, len(images))))
        return [
            self._build_instances(self.detections[group], image)
            for group, image in zip(groups, images, strict=False)
        ]

    def _build_instances(self, detections: NDArray, image: ImageRecord) -> Instances:
        """Convert the detection array of `image` to instances in pixels."""
        if self.is_normalized and len(detections) and not all(image.size_wh):
            raise UserError(
                f"{self.path} needs the size of {image.name}, which is missing. Restore the image."
            )
        scale_xy = image.size_wh if self.is_normalized else (1, 1)
        boxes = detections[:, BOX_COLUMNS] * (scale_xy * 2)
        labels = detections[:, LABEL_COLUMN].astype(np.int64)
        quads = get_quads(detections) * scale_xy if self.oriented else None
        return Instances.from_detections(boxes, labels, detections[:, SCORE_COLUMN], quads)

    def _resolve_images(
        self, images: Sequence[ImageRecord], dataset: Dataset, split: str
    ) -> dict[str, ImageRecord]:
        """The image of each key. Raises UserError unless keys and images correspond one to one."""
        mappings = self.list_image_mappings(ImageLookup(images, dataset, self.path))
        candidates = [
            {key: matches[0] for key, (_, matches) in mapping.items()}
            for mapping in mappings
            if all(len(matches) == 1 for _, matches in mapping.values())
        ]
        if not candidates:
            unresolved_names = [name for name, matches in mappings[0].values() if len(matches) != 1]
            raise UserError(
                f"{self.path} has predictions for {format_truncated_list(unresolved_names)}, which do not each name "
                f"one image of the {split} split of {dataset.root}. Select the split with `split`, or predict on "
                "only its images."
            )
        images_by_key = candidates[0]
        if len(candidates) > 1 and any(
            candidates[1][key] is not image for key, image in images_by_key.items()
        ):
            # Numeric file stems can also be valid COCO ids of other images.
            images_by_key = max(
                candidates, key=lambda candidate: self._count_overlaps(candidate, len(dataset.classes))
            )
        if len(set(map(id, images_by_key.values()))) < len(images_by_key):
            raise UserError(
                f"{self.path} lists an image of {dataset.root} twice. Predict on one split's images."
            )
        return images_by_key

    def _count_overlaps(self, images_by_key: dict[str, ImageRecord], class_count: int) -> int:
        """How many sampled ground-truth boxes have an overlapping detection of any class under this mapping."""
        images = list(images_by_key.values())
        ground_truth = [image.objects for image in images]
        detections = self._group_by_image(images, images_by_key)
        return int(count_overlaps(ground_truth, detections, len(self.class_keys), class_count).sum())

    def _resolve_labels(
        self, dataset: Dataset, split: str, images: Sequence[ImageRecord], detections: Sequence[Instances]
    ) -> NDArray:
        """The dataset's label for each of `class_keys`, or `UNUSED_CLASS` for one without ground-truth boxes."""
        numberings = self.list_class_numberings(dataset, split)
        resolver = ClassResolver(self.path, self.class_keys, dataset)
        ground_truth = [image.objects for image in images]
        mapping = resolver.select_mapping(numberings, ground_truth, detections)
        resolver.validate_names(mapping, ground_truth, detections)
        is_declared = numberings.is_declared and mapping is numberings.mappings[0]
        if self.class_keys and len(mapping) > 1 and not is_declared:
            class_list = format_truncated_list([f"{key} {name}" for key, name in mapping.items()], 20)
            dataset.diagnostics.add(DiagnosticCode.INFERRED_CLASS_IDS, class_list)
        return resolver.get_labels(mapping)
