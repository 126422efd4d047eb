"""Intersection areas of arbitrary simple polygons, for protocols that do not convert them to rotated boxes."""

import numpy as np
from numpy.typing import NDArray


def compute_polygon_intersections(first: NDArray, second: NDArray) -> NDArray:
    """(N,) intersection areas of paired (N, P, 2) and (N, Q, 2) xy polygons, convex or not, in either winding order.

    A polygon is the signed sum of the trapezoids under its edges. Two trapezoids intersect under the lower
    edge, and min(a, b) = (a + b - |a - b|) / 2, of which only |a - b| does not cancel over closed polygons.
    """
    first_ends = np.roll(first, -1, axis=1)
    second_ends = np.roll(second, -1, axis=1)
    total = np.zeros(len(first))
    for index in range(first.shape[1]):
        start = first[:, index, None]
        end = first_ends[:, index, None]
        left = np.maximum(np.minimum(start, end), np.minimum(second, second_ends))[..., 0]
        right = np.minimum(np.maximum(start, end), np.maximum(second, second_ends))[..., 0]
        left_gap, right_gap = (
            _interpolate_y(start, end, x) - _interpolate_y(second, second_ends, x) for x in (left, right)
        )
        gap_sum = np.abs(left_gap) + np.abs(right_gap)
        crossing_gap = (left_gap**2 + right_gap**2) / np.maximum(gap_sum, 1e-300)
        mean_gap = np.where(left_gap * right_gap < 0, crossing_gap, gap_sum) / 2
        sign = np.sign((end - start)[..., 0] * (second_ends - second)[..., 0])
        total += (sign * np.maximum(right - left, 0) * mean_gap).sum(1)
    return np.abs(total) / 2


def _interpolate_y(start: NDArray, end: NDArray, x: NDArray) -> NDArray:
    """The y coordinate of each edge at `x`, clamped to the edge."""
    width, height = np.moveaxis(end - start, -1, 0)
    fraction = (x - start[..., 0]) / np.where(width, width, 1)
    return start[..., 1] + fraction.clip(0, 1) * height
