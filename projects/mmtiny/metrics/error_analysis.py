"""Error analysis at IoU 0.5: the confusion matrix, and the top false positives and false negatives."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mmtiny.metrics.instance_table import InstanceTable
from mmtiny.metrics.matching import FALSE_POSITIVE, MatchResult
from mmtiny.metrics.protocols import IOU_50_INDEX

BACKGROUND = "background"
MAX_ERRORS_PER_IMAGE = 2


@dataclass
class DetectionError:
    """A false positive or a false negative.

    Attributes:
        instance_index: Into the image's detections for a false positive, and its ground truth for a false negative.
        score: For a false negative, that of its matched detection below the threshold, or 0 without one.
    """

    image_index: int
    instance_index: int
    score: float


def compute_confusion_matrix(matches: MatchResult, score_threshold: float) -> NDArray:
    """Return (classes + 1, classes + 1) counts: true classes in rows, predicted in columns, background last.

    A false positive that overlaps a false negative of another class is counted once, as a misclassification.
    """
    gt_labels = matches.ground_truth.labels
    detection_labels = matches.detections.labels
    background = matches.class_count
    assignment = matches.assignments[IOU_50_INDEX]
    is_above_threshold = matches.detections.scores >= score_threshold
    is_true_positive = is_above_threshold & (assignment >= 0)
    is_false_positive = is_above_threshold & (assignment == FALSE_POSITIVE)
    is_false_negative = matches.get_required_mask()
    is_false_negative[assignment[is_true_positive]] = False

    matrix = np.zeros((background + 1, background + 1), np.int64)
    correct_labels = detection_labels[is_true_positive]
    np.add.at(matrix, (correct_labels, correct_labels), 1)

    detection_indices, gt_indices, overlaps = matches.pairs
    is_unmatched = is_false_positive[detection_indices] & is_false_negative[gt_indices]
    candidates = np.flatnonzero(is_unmatched & (detection_labels[detection_indices] != gt_labels[gt_indices]))
    for pair_index in candidates[np.argsort(-overlaps[candidates], kind="stable")]:
        detection_index = detection_indices[pair_index]
        gt_index = gt_indices[pair_index]
        if is_false_positive[detection_index] and is_false_negative[gt_index]:
            is_false_positive[detection_index] = False
            is_false_negative[gt_index] = False
            matrix[gt_labels[gt_index], detection_labels[detection_index]] += 1

    matrix[background, :background] = np.bincount(detection_labels[is_false_positive], minlength=background)
    matrix[:background, background] = np.bincount(gt_labels[is_false_negative], minlength=background)
    return matrix


def find_top_false_positives(
    matches: MatchResult, score_threshold: float, max_count: int
) -> list[DetectionError]:
    """Return false positives by descending score."""
    scores = matches.detections.scores
    rows = np.flatnonzero((matches.assignments[IOU_50_INDEX] == FALSE_POSITIVE) & (scores >= score_threshold))
    rows = rows[np.argsort(-scores[rows], kind="stable")]
    return _select_errors(matches.detections[rows], scores[rows], max_count)


def find_top_false_negatives(
    matches: MatchResult, score_threshold: float, max_count: int
) -> list[DetectionError]:
    """Return false negatives by ascending score, and then by descending area."""
    ground_truth = matches.ground_truth
    assignment = matches.assignments[IOU_50_INDEX]
    is_true_positive = assignment >= 0
    matched_scores = np.full(len(ground_truth), -np.inf)
    matched_scores[assignment[is_true_positive]] = matches.detections.scores[is_true_positive]
    rows = np.flatnonzero(matches.get_required_mask() & (matched_scores < score_threshold))
    rows = rows[np.lexsort((-ground_truth.iou_areas[rows], matched_scores[rows]))]
    return _select_errors(ground_truth[rows], np.maximum(matched_scores[rows], 0), max_count)


def _select_errors(candidates: InstanceTable, scores: NDArray, max_count: int) -> list[DetectionError]:
    """Return the first `max_count` candidates, with at most `MAX_ERRORS_PER_IMAGE` from one image."""
    errors: list[DetectionError] = []
    counts_by_image: Counter[int] = Counter()
    for image_index, instance_index, score in zip(
        candidates.image_indices.tolist(), candidates.instance_indices.tolist(), scores.tolist(), strict=True
    ):
        if len(errors) == max_count:
            break
        if counts_by_image[image_index] < MAX_ERRORS_PER_IMAGE:
            counts_by_image[image_index] += 1
            errors.append(DetectionError(image_index, instance_index, score))
    return errors
