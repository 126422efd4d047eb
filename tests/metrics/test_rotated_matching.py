import pytest

from mmtiny.metrics.average_precision import evaluate_detections
from mmtiny.structures.instances import IgnoreType
from rotated_box_helpers import build_rotated_instances


def test_oriented_evaluation_matches_by_rotated_iou():
    """Both diagonals have the same horizontal box. The first detection lies in an ignore region."""
    ground_truth = build_rotated_instances(
        [[50, 50, 40, 6, 0.7854], [200, 50, 80, 80, 0.3]], ignore_types=[0, IgnoreType.REGION]
    )
    detections = build_rotated_instances(
        [[200, 50, 10, 6, 1], [50, 50, 40, 6, -0.7854], [50, 50, 40, 6, 0.7854]], scores=[0.9, 0.8, 0.7]
    )
    rotated_metrics, horizontal_metrics = (
        evaluate_detections([ground_truth], [detections], ["ship"], oriented) for oriented in (True, False)
    )
    assert (rotated_metrics["mAP"], horizontal_metrics["mAP"]) == pytest.approx((0.5, 1))
    assert "rotated" in rotated_metrics["convention"]
