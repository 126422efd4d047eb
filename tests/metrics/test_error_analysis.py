import pytest

from helpers import build_instances
from mmtiny.metrics.average_precision import compute_metrics
from mmtiny.metrics.error_analysis import (
    compute_confusion_matrix,
    find_top_false_negatives,
    find_top_false_positives,
)
from mmtiny.metrics.matching import MatchResult
from mmtiny.metrics.protocols import DEFAULT_PROTOCOL

SCORE_THRESHOLD = 0.5


@pytest.fixture
def matches():
    duplicated = [0, 0, 10, 10]
    misclassified = [20, 20, 30, 30]
    low_scoring = [40, 0, 50, 10]
    undetected = [80, 0, 99, 19]
    background = [60, 60, 70, 70]
    ground_truth = build_instances([duplicated, misclassified, low_scoring, undetected], [0, 1, 0, 0])
    detections = build_instances(
        [duplicated, duplicated, misclassified, background, low_scoring],
        [0, 0, 0, 1, 0],
        scores=[0.9, 0.6, 0.8, 0.7, 0.2],
    )
    return MatchResult([ground_truth], [detections], 2, DEFAULT_PROTOCOL, oriented=False)


def test_precision_and_recall_use_explicit_score_threshold(matches):
    car_metrics = compute_metrics(matches, ["car", "van"], SCORE_THRESHOLD)["classes"]["car"]
    assert (car_metrics["precision"], car_metrics["recall"]) == pytest.approx((1 / 3, 1 / 3))


def test_confusion_matrix_counts_misclassification_once(matches):
    assert compute_confusion_matrix(matches, SCORE_THRESHOLD).tolist() == [[1, 0, 2], [1, 0, 0], [1, 1, 0]]


def test_top_errors_are_ranked_and_limited_per_image(matches):
    false_positives = find_top_false_positives(matches, SCORE_THRESHOLD, max_count=9)
    false_negatives = find_top_false_negatives(matches, SCORE_THRESHOLD, max_count=9)
    assert [error.instance_index for error in false_positives] == [2, 3]
    assert [error.instance_index for error in false_negatives] == [3, 1]
