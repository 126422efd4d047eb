import numpy as np
import pytest

from mmtiny.ops.boxes import rbox_to_corners
from mmtiny.ops.polygons import compute_polygon_intersections
from mmtiny.ops.rotated_boxes import compute_intersection_areas


def test_polygon_intersection_supports_concave_quad():
    """The concave quad has area 20. Its part with x <= 2 is a trapezoid with parallel sides 10 and 2."""
    concave_quads = np.array([[[0, 0], [10, 0], [2, 2], [0, 10]]] * 2, float)
    rectangles = np.array([[[0, 10], [10, 10], [10, 0], [0, 0]], [[0, 0], [2, 0], [2, 10], [0, 10]]], float)
    assert compute_polygon_intersections(concave_quads, rectangles) == pytest.approx([20, 12])


def test_polygon_intersection_matches_rectangle_intersection():
    rboxes = np.random.default_rng(0).uniform([0, 0, 1, 1, -3], [20, 20, 30, 30, 3], (2, 500, 5))
    first, second = map(rbox_to_corners, rboxes)
    expected = compute_intersection_areas(first, second)
    assert compute_polygon_intersections(first, second) == pytest.approx(expected, abs=1e-8)
