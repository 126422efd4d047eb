"""Average precision (AP), and precision and recall at a score threshold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmtiny.metrics.matching import FALSE_POSITIVE, IGNORED, MatchResult
from mmtiny.metrics.protocols import (
    DEFAULT_PROTOCOL,
    IOU_50_INDEX,
    IOU_75_INDEX,
    AreaRange,
    EvaluationProtocol,
)
from mmtiny.structures.instances import Instances

AREA_RANGES = {
    "small": (0, 32**2),
    "medium": (32**2, 96**2),
    "large": (96**2, np.inf),
    **{f"under_{side}": (0, np.nextafter(side**2, 0)) for side in (8, 16, 32)},
}
RECALL_THRESHOLDS = np.linspace(0, 1, 101)


def evaluate_detections(
    ground_truth: Sequence[Instances],
    detections: Sequence[Instances],
    classes: Sequence[str],
    oriented: bool = False,
    protocol: EvaluationProtocol = DEFAULT_PROTOCOL,
) -> dict[str, Any]:
    """Match `detections` to `ground_truth`, both given per image, and return `compute_metrics`."""
    return compute_metrics(MatchResult(ground_truth, detections, len(classes), protocol, oriented), classes)


def compute_metrics(
    matches: MatchResult, classes: Sequence[str], score_threshold: float | None = None
) -> dict[str, Any]:
    """Return metrics in [0, 1], averaged over the classes that have ground truth. An undefined metric is None.

    Args:
        score_threshold: For `precision` and `recall` at IoU 0.5. The default maximizes the mean F1.
    """
    gt_counts = count_ground_truth(matches)
    ap = compute_average_precisions(matches)
    area_ranges = AREA_RANGES | dict(matches.protocol.area_subsets)
    ap_by_area = {name: compute_average_precisions(matches, bounds) for name, bounds in area_ranges.items()}
    threshold_rule = "stated"
    if score_threshold is None:
        threshold_rule = "best F1"
        score_threshold = _find_best_f1_threshold(matches)
    precision, recall = compute_precision_recall(matches, score_threshold or 0.0)
    oriented = matches.detections.is_oriented
    return {
        "mAP": compute_nanmean(ap),
        "mAP50": compute_nanmean(ap[IOU_50_INDEX]),
        "mAP75": compute_nanmean(ap[IOU_75_INDEX]),
        **{f"mAP_{name}": compute_nanmean(area_ap) for name, area_ap in ap_by_area.items()},
        **{f"mAP50_{name}": compute_nanmean(area_ap[IOU_50_INDEX]) for name, area_ap in ap_by_area.items()},
        "precision": compute_nanmean(precision),
        "recall": compute_nanmean(recall),
        "score_threshold": score_threshold,
        "threshold_rule": threshold_rule,
        "classes": {
            name: {
                "boxes": int(gt_counts[label]),
                "AP": compute_nanmean(ap[:, label]),
                "AP50": compute_nanmean(ap[IOU_50_INDEX, label]),
                "precision": compute_nanmean(precision[label]),
                "recall": compute_nanmean(recall[label]),
            }
            for label, name in enumerate(classes)
        },
        "images": matches.image_count,
        "boxes": int(gt_counts.sum()),
        "oriented": oriented,
        "convention": matches.protocol.format_title(oriented),
    }


def compute_precision_recall(matches: MatchResult, score_threshold: float) -> tuple[NDArray, NDArray]:
    """Return each class's precision and recall at IoU 0.5; NaN for a class without ground truth."""
    gt_counts = count_ground_truth(matches)
    true_positives, false_positives = np.array(
        [_count_positives(matches, label, np.array(score_threshold)) for label in range(matches.class_count)]
    ).T
    precision = np.where(gt_counts, true_positives / np.maximum(true_positives + false_positives, 1), np.nan)
    recall = np.where(gt_counts, true_positives / np.maximum(gt_counts, 1), np.nan)
    return precision, recall


def compute_operating_point(
    matches: MatchResult, classes: Sequence[str], score_threshold: float
) -> dict[str, Any]:
    """Return the mean and per-class precision and recall at `score_threshold`."""
    precision, recall = compute_precision_recall(matches, score_threshold)
    return {
        "score_threshold": score_threshold,
        "precision": compute_nanmean(precision),
        "recall": compute_nanmean(recall),
        "classes": {
            name: {"precision": compute_nanmean(precision[label]), "recall": compute_nanmean(recall[label])}
            for label, name in enumerate(classes)
        },
    }


def count_ground_truth(matches: MatchResult, area_range: AreaRange | None = None) -> NDArray:
    """Return each class's count of ground truth that is not ignored."""
    labels = matches.ground_truth.labels[matches.get_required_mask(area_range)]
    return np.bincount(labels, minlength=matches.class_count)


def compute_average_precisions(matches: MatchResult, area_range: AreaRange | None = None) -> NDArray:
    """Return AP, shape (IoU thresholds, classes); NaN for a class without ground truth in `area_range`."""
    gt_counts = count_ground_truth(matches, area_range)
    ap = np.full((len(matches.assignments), matches.class_count), np.nan)
    if not gt_counts.any():
        return ap
    assignments = matches.assignments if area_range is None else matches.compute_assignments(area_range)
    for iou_index, label in np.ndindex(*ap.shape):
        if gt_counts[label]:
            assignment = assignments[iou_index, matches.class_slices[label]]
            true_positives, detection_counts, total_detections = _accumulate_counts(assignment)
            ap[iou_index, label] = matches.protocol.compute_average_precision(
                true_positives[:, None],
                detection_counts[:, None],
                gt_counts[label, None],
                np.array([total_detections]),
            ).item()
    return ap


def compute_pr_curves(matches: MatchResult) -> NDArray:
    """Return (classes, 101) interpolated precision at `RECALL_THRESHOLDS` and IoU 0.5; NaN without ground truth."""
    curves = np.full((matches.class_count, len(RECALL_THRESHOLDS)), np.nan)
    for label, gt_count in enumerate(count_ground_truth(matches)):
        if gt_count:
            assignment = matches.assignments[IOU_50_INDEX, matches.class_slices[label]]
            true_positives, detection_counts, _ = _accumulate_counts(assignment)
            precision = np.append(true_positives / detection_counts, 0)
            envelope = np.maximum.accumulate(precision[::-1])[::-1]
            curves[label] = envelope[np.searchsorted(true_positives / gt_count, RECALL_THRESHOLDS)]
    return curves


def compute_nanmean(values: NDArray) -> float | None:
    """Return the mean of the values that are not NaN, or None if there are none."""
    valid_values = np.asarray(values)[~np.isnan(values)]
    return float(valid_values.mean()) if valid_values.size else None


def _accumulate_counts(assignment: NDArray) -> tuple[NDArray, NDArray, int]:
    """Return the cumulative true-positive and detection counts at each true positive, and the detection total.

    `assignment` covers one class by descending score. Ignored detections are not counted.
    """
    assignment = assignment[assignment != IGNORED]
    detection_counts = np.flatnonzero(assignment >= 0) + 1.0
    true_positives = np.arange(1.0, len(detection_counts) + 1)
    return true_positives, detection_counts, len(assignment)


def _count_positives(matches: MatchResult, label: int, score_thresholds: NDArray) -> tuple[NDArray, NDArray]:
    """Count one class's true and false positives at IoU 0.5 that score at least each of `score_thresholds`."""
    rows = matches.class_slices[label]
    assignment = matches.assignments[IOU_50_INDEX, rows]
    negated_scores = -matches.detections.scores[rows]  # Ascending, as `searchsorted` requires.
    true_positives = np.searchsorted(negated_scores[assignment >= 0], -score_thresholds, "right")
    false_positives = np.searchsorted(
        negated_scores[assignment == FALSE_POSITIVE], -score_thresholds, "right"
    )
    return true_positives, false_positives


def _find_best_f1_threshold(matches: MatchResult) -> float | None:
    # F1 increases only at a true positive, so their scores are the only candidates.
    thresholds = np.unique(matches.detections.scores[matches.assignments[IOU_50_INDEX] >= 0])
    f1_sums = np.zeros(len(thresholds))
    for label, gt_count in enumerate(count_ground_truth(matches)):
        if gt_count:
            true_positives, false_positives = _count_positives(matches, label, thresholds)
            f1_sums += 2 * true_positives / (true_positives + false_positives + gt_count)
    return float(thresholds[f1_sums.argmax()]) if len(thresholds) else None
