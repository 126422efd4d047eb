"""Where the `dota` and `soda` protocols differ from the others, with hand-computed values."""

from dataclasses import replace

import numpy as np
import pytest

from helpers import build_instances
from mmtiny.metrics.average_precision import evaluate_detections
from mmtiny.metrics.protocols import PROTOCOLS

SQUARE = [[0, 0], [10, 0], [10, 10], [0, 10]]


def evaluate_image(protocol_name, ground_truth, detections, oriented=False):
    return evaluate_detections([ground_truth], [detections], ["car"], oriented, PROTOCOLS[protocol_name])


def build_polygon_instances(polygons, scores=None):
    polygons = [np.array(polygon, float) for polygon in polygons]
    boxes = [[*polygon.min(0), *polygon.max(0)] for polygon in polygons]
    return replace(build_instances(boxes, scores=scores), outlines=polygons)


def test_dota_adds_one_pixel_to_horizontal_boxes():
    """IoU is 48/100 in continuous coordinates, and 63.8/121 = 0.527 with inclusive pixels."""
    ground_truth = build_instances([[0, 0, 10, 10]])
    detections = build_instances([[0, 0, 10, 4.8]], scores=[0.9])
    assert evaluate_image("voc07", ground_truth, detections)["mAP"] == 0
    assert evaluate_image("dota", ground_truth, detections)["mAP"] == pytest.approx(0.1)


def test_dota_truncates_horizontal_ground_truth_only():
    """Equal boxes have IoU 10.1² / (2 * 121 - 10.1²) = 0.729, which passes five thresholds."""
    box = [0.9, 0.9, 10.9, 10.9]
    metrics = evaluate_image("dota", build_instances([box]), build_instances([box], scores=[1]))
    assert metrics["mAP"] == pytest.approx(0.5)


def test_dota_compares_quadrilaterals_without_added_pixel():
    """The trapezoid covers 0.72 of its minimum-area rectangle."""
    trapezoid = [[0, 0], [10, 0], [10, 10], [5.6, 10]]
    ground_truth = build_polygon_instances([trapezoid])
    detections = build_polygon_instances([SQUARE], [0.9])
    assert evaluate_image("voc07", ground_truth, detections, oriented=True)["mAP"] == pytest.approx(1)
    assert evaluate_image("dota", ground_truth, detections, oriented=True)["mAP"] == pytest.approx(0.5)


def test_dota_matches_quad_whose_center_is_outside_the_object():
    """IoU is 32/50, and the center of the detection's box has x = 5."""
    ground_truth = build_polygon_instances([[[0, 0], [4, 0], [4, 6], [0, 10]]])
    detections = build_polygon_instances([[[0, 0], [10, 0], [5, 5], [0, 10]]], [0.9])
    assert evaluate_image("dota", ground_truth, detections, oriented=True)["mAP"] == pytest.approx(0.3)


def test_soda_ignores_objects_and_false_positives_above_1024_pixels():
    boxes = [[0, 0, 10, 10], [20, 0, 35, 15], [40, 0, 72, 32], [100, 0, 140, 40], [200, 0, 300, 100]]
    detections = build_instances([[0, 200, 50, 250], boxes[0], boxes[1]], scores=[0.9, 0.8, 0.7])
    metrics = evaluate_image("soda", build_instances(boxes), detections)
    assert (metrics["boxes"], metrics["precision"]) == (3, 1)
    assert metrics["mAP"] == pytest.approx(67 / 101)
    assert [metrics[f"mAP_{name}"] for name in ("eS", "rS", "gS", "Normal")] == pytest.approx([1, 1, 0, 0])


def test_soda_ignored_object_absorbs_one_detection():
    ground_truth = build_instances([[0, 0, 33, 33], [50, 0, 60, 10]])
    detections = build_instances([[0, 0, 32, 32], [0, 0, 32, 32], [50, 0, 60, 10]], scores=[0.9, 0.8, 0.7])
    assert evaluate_image("soda", ground_truth, detections)["mAP50"] == pytest.approx(0.5)


def test_soda_drops_thin_and_non_quadrilateral_oriented_objects():
    thin = [[20, 0], [30, 0], [30, 1.5], [20, 1.5]]
    pentagon = [[40, 0], [50, 0], [52, 5], [50, 10], [40, 10]]
    ground_truth = build_polygon_instances([thin, pentagon, SQUARE])
    detections = build_polygon_instances([SQUARE], [0.9])
    metrics = evaluate_image("soda", ground_truth, detections, oriented=True)
    assert (metrics["boxes"], metrics["mAP"]) == pytest.approx((1, 1))
