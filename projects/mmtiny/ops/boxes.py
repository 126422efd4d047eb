"""Horizontal box geometry. Boxes are (N, 4) xyxy in pixels, with the origin at the image's top left corner."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

MIN_AREA = 1e-12


def compute_areas(boxes: NDArray) -> NDArray:
    """(...,) areas of (..., 4) boxes."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_centers(boxes: NDArray) -> NDArray:
    """(N, 2) xy centers."""
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def compute_box_sizes(boxes: NDArray) -> NDArray:
    """(N, 2) widths and heights."""
    return boxes[:, 2:] - boxes[:, :2]


def intersect_boxes(first: NDArray, second: NDArray) -> NDArray:
    """(..., 4) intersections of (..., 4) boxes, with broadcasting. Disjoint boxes give a box of zero area."""
    top_left = np.maximum(first[..., :2], second[..., :2])
    bottom_right = np.maximum(np.minimum(first[..., 2:], second[..., 2:]), top_left)
    return np.concatenate([top_left, bottom_right], axis=-1)


def compute_box_intersections(first: NDArray, second: NDArray) -> NDArray:
    """(...,) intersection areas of (..., 4) boxes, with broadcasting."""
    return compute_areas(intersect_boxes(first, second))


def box_iou(first: NDArray, second: NDArray, mode: Literal["iou", "ios"] = "iou") -> NDArray:
    """(...,) overlaps of (..., 4) boxes, with broadcasting; `first[:, None]` gives the (N, M) matrix.

    Mode "iou" divides the intersection by the union, and "ios" by the smaller area. Empty boxes give 0.
    """
    intersections = compute_box_intersections(first, second)
    if mode == "ios":
        denominators = np.minimum(compute_areas(first), compute_areas(second))
    else:
        denominators = compute_areas(first) + compute_areas(second) - intersections
    return intersections / np.maximum(denominators, MIN_AREA)


def xywh_to_xyxy(boxes: NDArray) -> NDArray:
    return np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1)


def xyxy_to_xywh(boxes: NDArray) -> NDArray:
    return np.concatenate([boxes[:, :2], compute_box_sizes(boxes)], axis=1)


def xyxy_to_corners(boxes: NDArray) -> NDArray:
    """(N, 4, 2) xy corners, clockwise from the top left."""
    return boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)


def points_to_xyxy(points: NDArray) -> NDArray:
    """(..., 4) bounding boxes of (..., P, 2) xy point sets."""
    return np.concatenate([points.min(axis=-2), points.max(axis=-2)], axis=-1)


def rbox_to_corners(boxes: NDArray) -> NDArray:
    """(N, 4, 2) xy corners of (N, 5) rotated boxes: center, size, and clockwise angle in radians."""
    cos = np.cos(boxes[:, 4])
    sin = np.sin(boxes[:, 4])
    half_width = np.stack([cos, sin], axis=1) * boxes[:, 2:3] / 2
    half_height = np.stack([-sin, cos], axis=1) * boxes[:, 3:4] / 2
    offsets = [
        -half_width - half_height,
        half_width - half_height,
        half_width + half_height,
        half_height - half_width,
    ]
    return boxes[:, None, :2] + np.stack(offsets, axis=1)


def get_polygons_or_corners(boxes: NDArray, polygons: Sequence[NDArray | None] | None) -> list[NDArray]:
    """Each instance's (P, 2) polygon, or the corners of its box if it has none."""
    pairs = zip(polygons or [None] * len(boxes), xyxy_to_corners(boxes), strict=True)
    return [corners if polygon is None else polygon for polygon, corners in pairs]


def clip_boxes(boxes: NDArray, size_wh: tuple[int, int]) -> NDArray:
    return np.minimum(np.maximum(boxes, 0), size_wh * 2)


def crop_boxes(boxes: NDArray, size_wh: tuple[int, int]) -> tuple[NDArray, NDArray]:
    """Clip boxes to a window at the origin. Returns them with the (N,) visible fraction of each area."""
    clipped = clip_boxes(boxes, size_wh)
    return clipped, compute_areas(clipped) / compute_areas(boxes)


def expand_to_min_size(boxes: NDArray, min_size: float) -> NDArray:
    """Expand each width and height to at least `min_size`, keeping the center."""
    margin = np.maximum(min_size - compute_box_sizes(boxes), 0) / 2
    return boxes + np.concatenate([-margin, margin], axis=1)


def compute_inscribed_squares(boxes: NDArray) -> NDArray:
    """(N, 4) the largest concentric square inside each box."""
    centers = compute_centers(boxes)
    half_size = compute_box_sizes(boxes).min(axis=1, keepdims=True) / 2
    return np.concatenate([centers - half_size, centers + half_size], axis=1)


def transform_points(points: NDArray, affine: NDArray) -> NDArray:
    """Apply a (2, 3) affine matrix to (..., 2) xy points."""
    return points @ affine[:, :2].T + affine[:, 2]


def transform_boxes(boxes: NDArray, affine: NDArray) -> NDArray:
    """Apply a (2, 3) affine matrix to the corners of each box, and return their bounding box."""
    return points_to_xyxy(transform_points(xyxy_to_corners(boxes), affine))


def compute_tile_starts(length: int, tile_size: int, overlap: int) -> list[int]:
    """Tile offsets along one axis. The last tile ends at `length`, so its overlap may exceed `overlap`."""
    return [*range(0, length - tile_size, tile_size - overlap), max(length - tile_size, 0)]


def compute_square_window(
    center: NDArray, side: float, size_wh: tuple[int, int]
) -> tuple[int, int, int, int]:
    """An integer xyxy square around the xy `center`, shifted and clipped to lie inside the image."""
    window_wh = np.minimum(side, size_wh).astype(int)
    left, top = np.clip(center - window_wh / 2, 0, size_wh - window_wh).astype(int).tolist()
    return left, top, left + int(window_wh[0]), top + int(window_wh[1])
