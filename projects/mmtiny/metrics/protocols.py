"""Evaluation protocols: how detections are matched to ground truth, and how AP is integrated."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from mmtiny.errors import UserError

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
IOU_50_INDEX = 0
IOU_75_INDEX = 5

AreaRange = tuple[float, float]
ALL_AREAS = (0.0, np.inf)
SODA_SUBSETS = (("eS", (0, 12**2)), ("rS", (12**2, 20**2)), ("gS", (20**2, 32**2)), ("Normal", (32**2, 2000)))


class ProtocolName(StrEnum):
    """The values of the `convention` parameter. Study records store them."""

    DEFAULT = "default"
    COCO = "coco"
    VOC07 = "voc07"
    ULTRALYTICS = "ultralytics"
    DOTA = "dota"
    SODA = "soda"


@dataclass(frozen=True)
class EvaluationProtocol:
    """The rules of one benchmark's evaluator.

    Attributes:
        title: For display only.
        match_next_best: A detection whose best ground truth is already matched may match the next best, and
            prefers ground truth that is not ignored.
        recall_steps: Precision is sampled at `recall_steps + 1` evenly spaced recall thresholds.
        interpolate_to_full_recall: The PR curve is extended linearly to precision 0 at recall 1, and integrated
            by the trapezoidal rule.
        strict_iou_threshold: A match needs IoU > threshold, instead of IoU >= threshold.
        max_detections_per_class: Applies within each image.
        keep_raw_annotations: Ground truth keeps its file's areas, order, out-of-bounds coordinates and duplicates.
        inclusive_pixels: A horizontal box includes its last row and column, and ground truth is truncated to integers.
        exact_quads: Oriented IoU is that of the quadrilaterals, instead of their minimum-area rectangles.
        reuse_ignored: An ignored object matches any number of detections, instead of one.
        area_range: Inclusive, in square pixels. Objects and false positives outside it are ignored.
        area_subsets: Named area ranges that are reported in addition to the standard ones.
        min_quad_side: If set, oriented ground truth is dropped if it has a shorter side or more than four vertices.
    """

    name: ProtocolName
    title: str
    match_next_best: bool = False
    recall_steps: int = 100
    interpolate_to_full_recall: bool = False
    strict_iou_threshold: bool = False
    max_detections_per_class: int | None = None
    max_detections_per_image: int | None = None
    keep_raw_annotations: bool = False
    inclusive_pixels: bool = False
    exact_quads: bool = False
    reuse_ignored: bool = False
    area_range: AreaRange = ALL_AREAS
    area_subsets: tuple[tuple[str, AreaRange], ...] = ()
    min_quad_side: float | None = None

    def format_title(self, oriented: bool) -> str:
        return f"{self.title}, with rotated IoU" if oriented else self.title

    def compute_average_precision(
        self, true_positives: NDArray, detection_counts: NDArray, gt_count: NDArray, total_detections: NDArray
    ) -> NDArray:
        """Return one class's AP, shape (S,), for S weightings of the images. It is exact for float64 input.

        Args:
            true_positives: (K, S) cumulative count at each of the K true positives, by descending score.
            detection_counts: (K, S) cumulative count of true and false positives at the same ranks.
            gt_count: (S,) ground truth that is not ignored. AP is NaN where it is 0.
            total_detections: (S,) all true and false positives.
        """
        steps = self.recall_steps
        divisor = np.maximum(gt_count, 1)
        precision = true_positives / np.maximum(detection_counts, 1)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        reached_counts = self._count_reached_thresholds(true_positives, divisor)
        area = np.zeros(len(gt_count))
        if len(true_positives):
            increments = reached_counts[1:] - reached_counts[:-1]
            area += reached_counts[0] * envelope[0] + np.einsum("kd,kd->d", increments, envelope[1:])
        if self.interpolate_to_full_recall and len(true_positives):
            # The remaining thresholds lie on a line, so their mean precision is that of their midpoint.
            remaining_count = steps + 1 - reached_counts[-1]
            max_recall = true_positives[-1] / divisor
            slope = true_positives[-1] / np.maximum(total_detections, 1) / np.maximum(1 - max_recall, 1e-12)
            area += remaining_count * slope * (remaining_count - 1) / (2 * steps) - envelope[0] / 2
        normalizer = steps if self.interpolate_to_full_recall else steps + 1
        return np.where(gt_count > 0, area / normalizer, np.nan)

    def _count_reached_thresholds(self, true_positives: NDArray, gt_count: NDArray) -> NDArray:
        """Count the recall thresholds up to each recall; with `interpolate_to_full_recall`, strictly below it."""
        if true_positives.dtype == np.float64:
            # The reference implementations compare with inexact thresholds, such as 0.30000000000000004.
            thresholds = np.linspace(0, 1, self.recall_steps + 1)
            recall = true_positives / gt_count
            return np.searchsorted(thresholds, recall, "left" if self.interpolate_to_full_recall else "right")
        scaled_recall = true_positives * self.recall_steps / gt_count
        return np.ceil(scaled_recall) if self.interpolate_to_full_recall else np.floor(scaled_recall) + 1


PROTOCOLS: dict[str, EvaluationProtocol] = {
    protocol.name: protocol
    for protocol in (
        EvaluationProtocol(ProtocolName.DEFAULT, "COCO AP over all detections", match_next_best=True),
        EvaluationProtocol(
            ProtocolName.COCO,
            "strict COCO AP, as pycocotools",
            match_next_best=True,
            max_detections_per_class=100,
            keep_raw_annotations=True,
        ),
        EvaluationProtocol(
            ProtocolName.VOC07,
            "VOC07 11-point AP",
            recall_steps=10,
            strict_iou_threshold=True,
            reuse_ignored=True,
        ),
        EvaluationProtocol(
            ProtocolName.ULTRALYTICS,
            "Ultralytics 8.1 AP",
            interpolate_to_full_recall=True,
            max_detections_per_image=300,
            reuse_ignored=True,
        ),
        EvaluationProtocol(
            ProtocolName.DOTA,
            "DOTA devkit 11-point AP",
            recall_steps=10,
            strict_iou_threshold=True,
            keep_raw_annotations=True,
            inclusive_pixels=True,
            exact_quads=True,
            reuse_ignored=True,
        ),
        EvaluationProtocol(
            ProtocolName.SODA,
            "SODA-A AP of areas up to 1024 px",
            max_detections_per_class=20_000,
            keep_raw_annotations=True,
            area_range=(0, 32**2),
            area_subsets=SODA_SUBSETS,
            min_quad_side=2,
        ),
    )
}
DEFAULT_PROTOCOL = PROTOCOLS[ProtocolName.DEFAULT]


def get_protocol(name: str) -> EvaluationProtocol:
    """Look up a protocol, also under spellings such as "strict-coco", "Ultralytics 8.1" and "SODA-A"."""
    key = str(name).lower().replace("_", "").replace("-", "").replace(" ", "")
    key = key.removeprefix("strict").removesuffix("strict").removesuffix("8.1").removesuffix("81")
    if key == "sodaa":
        key = ProtocolName.SODA
    if key not in PROTOCOLS:
        raise UserError(f"Unknown `convention` '{name}'. Choose from {', '.join(PROTOCOLS)}.")
    return PROTOCOLS[key]
