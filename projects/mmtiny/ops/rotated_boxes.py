"""Oriented box geometry. All lengths are in pixels.

Rotated boxes (rboxes) are (N, 5): xy center, long side, short side, and the long side's clockwise angle from the
x axis in radians. Quads are (N, 4, 2) consecutive xy corners.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from mmtiny.ops.boxes import MIN_AREA, compute_box_sizes, compute_centers

ENCODED_RBOX_SIZE = 8


def polygons_to_rboxes(polygons: Sequence[NDArray]) -> NDArray:
    """The minimum-area rotated box of each (P, 2) polygon, with its angle in [-π/2, π/2)."""
    rboxes = np.zeros((len(polygons), 5))
    for rbox, polygon in zip(rboxes, polygons, strict=True):
        # OpenCV uses float32, which is too imprecise for the absolute coordinates of a large image.
        origin = polygon[0]
        center, size, degrees = cv2.minAreaRect((polygon - origin).astype(np.float32))
        long_side_degrees = degrees + 90 * (size[0] < size[1])
        rbox[:] = *(center + origin), max(size), min(size), long_side_degrees
    rboxes[:, 4] = np.radians((rboxes[:, 4] + 90) % 180 - 90)
    return rboxes


def rbox_to_unrotated_xyxy(rboxes: NDArray) -> NDArray:
    """(N, 4) xyxy boxes with the center and size of each rotated box, and an angle of 0."""
    centers = rboxes[:, :2]
    half_sizes = rboxes[:, 2:4] / 2
    return np.hstack([centers - half_sizes, centers + half_sizes])


def encode_angles(angles: NDArray) -> NDArray:
    """(N, 4) phases cos 2θ, sin 2θ, cos 4θ and sin 4θ, which are continuous under rotation (Yu and Da, 2023).

    The first pair identifies the long side. The second is well defined for a square too.
    """
    return np.column_stack([np.cos(2 * angles), np.sin(2 * angles), np.cos(4 * angles), np.sin(4 * angles)])


def decode_rboxes(encoded: NDArray) -> NDArray:
    """Rotated boxes from (N, 8) rows: an unrotated xyxy box, followed by the output of `encode_angles`."""
    boxes = encoded[:, :4]
    cos2, sin2, cos4, sin4 = encoded[:, 4:].T
    base_angles = np.arctan2(sin4, cos4) / 4  # Modulo π/2.
    is_perpendicular = cos2 * np.cos(2 * base_angles) + sin2 * np.sin(2 * base_angles) < 0
    angles = base_angles + is_perpendicular * np.pi / 2
    return np.column_stack([compute_centers(boxes), compute_box_sizes(boxes), angles])


def compute_polygon_areas(polygons: NDArray) -> NDArray:
    """(...,) areas of (..., P, 2) polygons, by the shoelace formula."""
    x, y = np.moveaxis(polygons - polygons[..., :1, :], -1, 0)
    return np.abs((x[..., :-1] * y[..., 1:] - x[..., 1:] * y[..., :-1]).sum(-1)) / 2


def compute_intersection_areas(quads: NDArray, parallelograms: NDArray) -> NDArray:
    """(N,) intersection areas of paired (N, 4, 2) quads and parallelograms.

    In the basis that maps the parallelogram to the unit square, clamping the quad's boundary to that square gives
    the boundary of the intersection. Touching and coincident edges need no special case.
    """
    origin = parallelograms[:, :1]
    ax, ay = (parallelograms[:, 1, None] - origin).transpose(2, 0, 1)
    bx, by = (parallelograms[:, 3, None] - origin).transpose(2, 0, 1)
    x, y = (quads - origin).transpose(2, 0, 1)
    determinant = ax * by - ay * bx
    nonzero_determinant = np.where(determinant, determinant, 1)
    vertices = np.stack([x * by - y * bx, y * ax - x * ay], 2) / nonzero_determinant[..., None]
    edges = np.roll(vertices, -1, axis=1) - vertices
    nonzero_edges = np.where(edges, edges, 1)
    # Five parameters in [0, 1] per edge: its start, and its crossings of the square's four boundary lines.
    crossings = np.dstack([0 * x, -vertices / nonzero_edges, (1 - vertices) / nonzero_edges])
    crossings = np.sort(crossings.clip(0, 1), axis=2)
    boundary = (vertices[:, :, None] + crossings[..., None] * edges[:, :, None]).clip(0, 1)
    return compute_polygon_areas(boundary.reshape(len(quads), 4 * 5, 2)) * np.abs(determinant[:, 0])


def quad_iou(quads: NDArray, parallelograms: NDArray) -> NDArray:
    """(N,) IoU of paired (N, 4, 2) quads and parallelograms."""
    intersections = compute_intersection_areas(quads, parallelograms)
    unions = compute_polygon_areas(quads) + compute_polygon_areas(parallelograms) - intersections
    return intersections / np.maximum(unions, MIN_AREA)
