"""Merging the detections of overlapping rasters, so that each object appears once in the map layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from mmtiny.ops.boxes import points_to_xyxy, xyxy_to_corners
from mmtiny.ops.rotated_boxes import compute_intersection_areas, compute_polygon_areas
from mmtiny.structures.image import ImageRecord

if TYPE_CHECKING:
    from mmtiny.io.georeference import Georeference


EARTH_RADIUS_M = 6_371_000
# A box within this distance of the raster's border may show only a fragment of its object.
BORDER_MARGIN_PX = 2
MIN_IOU = 0.3
MIN_IOU_ACROSS_CLASSES = 0.7
# Intersection over the smaller area. Two fragments share only the strip in which the rasters overlap.
MIN_CONTAINMENT = 0.7
MIN_FRAGMENT_CONTAINMENT = 0.05
MAX_LEAF_SIZE = 128


@dataclass
class MapLayer:
    """The detections of one georeferenced image or frame.

    Attributes:
        quads: (N, 4, 2) xy corners, in pixels.
        points: (N, 4, 3) the same corners in meters on a sphere, which is continuous across the antimeridian.
    """

    image: ImageRecord
    georeference: Georeference
    quads: NDArray
    points: NDArray

    @classmethod
    def from_image(cls, image: ImageRecord, georeference: Georeference) -> Self:
        quads = np.array(image.objects.get_polygons(), float).reshape(-1, 4, 2)
        longitude, latitude = np.radians(georeference.to_degrees(quads) if len(quads) else quads).T
        directions = [
            np.cos(latitude) * np.cos(longitude),
            np.cos(latitude) * np.sin(longitude),
            np.sin(latitude),
        ]
        return cls(image, georeference, quads, EARTH_RADIUS_M * np.array(directions).T)

    def compute_border_mask(self) -> NDArray:
        """(N,) whether each box touches the raster's border."""
        boxes = self.image.objects.boxes
        margins = np.hstack([boxes[:, :2], self.image.size_wh - boxes[:, 2:]])
        return (margins < BORDER_MARGIN_PX).any(1)


def merge_map_layers(layers: Sequence[MapLayer]) -> list[MapLayer]:
    """Return `layers` without the duplicates between different files.

    Of an object's detections, the highest-scoring one that touches no border is kept. If all touch a border,
    the highest-scoring one is extended to enclose the others.
    """
    file_indices = {name: index for index, name in enumerate({layer.image.file_name for layer in layers})}
    if len(file_indices) < 2:
        return list(layers)
    counts = [len(layer.quads) for layer in layers]
    files = np.repeat([file_indices[layer.image.file_name] for layer in layers], counts)
    points = np.concatenate([layer.points for layer in layers])
    quads = np.concatenate([layer.quads for layer in layers])
    labels = np.concatenate([layer.image.objects.labels for layer in layers])
    scores = np.concatenate([np.asarray(layer.image.objects.scores) for layer in layers])
    border_mask = np.concatenate([layer.compute_border_mask() for layer in layers])

    keep_mask = np.ones(len(points), bool)
    for cluster in _cluster_pairs(_match_duplicates(points, files, labels, border_mask), files):
        best = max(cluster, key=lambda index: (not border_mask[index], scores[index]))
        keep_mask[cluster] = False
        keep_mask[best] = True
        if border_mask[best]:
            quads[best] = _extend_quad(quads[best], points[best], points[cluster])
    offsets = np.cumsum(counts)[:-1]
    return [
        MapLayer(
            replace(layer.image, objects=layer.image.objects[mask]),
            layer.georeference,
            layer_quads[mask],
            layer.points[mask],
        )
        for layer, mask, layer_quads in zip(
            layers, np.split(keep_mask, offsets), np.split(quads, offsets), strict=True
        )
    ]


def _find_intersecting_pairs(lower: NDArray, upper: NDArray, files: NDArray) -> Iterator[NDArray]:
    """Yield (M, 2) index pairs of intersecting (N, 3) bounds from different files, with repeats.

    Space is partitioned as in a k-d tree, which takes O(N log N) time.
    """
    pending = [np.arange(len(files))]
    while pending:
        indices = pending.pop()
        if len(indices) < 2 or not np.ptp(files[indices]):
            continue
        low = lower[indices]
        high = upper[indices]
        if len(indices) > MAX_LEAF_SIZE:
            axis = int(low.std(0).argmax())
            median = np.median(low[:, axis])
            halves = [indices[low[:, axis] < median], indices[high[:, axis] >= median]]
            if max(map(len, halves)) < 0.8 * len(indices):
                pending += halves
                continue
        for start in range(0, len(indices), MAX_LEAF_SIZE):
            rows = slice(start, start + MAX_LEAF_SIZE)
            mask = files[indices[rows], None] < files[indices]
            for axis in range(3):
                mask &= (low[rows, None, axis] <= high[:, axis]) & (high[rows, None, axis] >= low[:, axis])
            yield indices[np.argwhere(mask) + np.array([start, 0])]


def _project_to_quad_frame(points: NDArray, frames: NDArray) -> NDArray:
    """(..., P, 3) points as (..., P, 2), in coordinates where the (..., 4, 3) quad `frames` is the unit square."""
    origins = frames[..., :1, :]
    return (points - origins) @ np.linalg.pinv(frames[..., [1, 3], :] - origins)


def _match_duplicates(points: NDArray, files: NDArray, labels: NDArray, border_mask: NDArray) -> NDArray:
    """(M, 2) index pairs that may show one object: those of one class first, then by descending IoU."""
    # The margin covers the earth's curvature, along the axis in which a quad has no extent.
    margins = 0.01 * np.ptp(points, axis=1).max(1, keepdims=True)
    candidates = _find_intersecting_pairs(points.min(1) - margins, points.max(1) + margins, files)
    pairs = np.unique(np.concatenate([np.zeros((0, 2), int), *candidates]), axis=0)
    first, second = pairs.T
    projected = _project_to_quad_frame(points[second], points[first])
    area_ratios = compute_polygon_areas(projected)
    intersections = compute_intersection_areas(
        projected, xyxy_to_corners(np.tile([0.0, 0, 1, 1], (len(pairs), 1)))
    )
    ious = intersections / (1 + area_ratios - intersections)
    containments = intersections / area_ratios.clip(1e-12, 1)
    min_containments = np.where(border_mask[pairs].all(1), MIN_FRAGMENT_CONTAINMENT, MIN_CONTAINMENT)
    is_same_class = labels[first] == labels[second]
    is_duplicate = np.where(
        is_same_class, (ious > MIN_IOU) | (containments > min_containments), ious > MIN_IOU_ACROSS_CLASSES
    )
    order = np.lexsort((-ious, ~is_same_class))
    return pairs[order[is_duplicate[order]]]


def _cluster_pairs(pairs: NDArray, files: NDArray) -> list[list[int]]:
    """Join `pairs` greedily. A cluster has at most one detection per file, so adjacent objects stay separate."""
    clusters: dict[int, list[int]] = {}
    for first, second in pairs.tolist():
        members = clusters.get(first, [first]) + clusters.get(second, [second])
        if len(set(files[members].tolist())) == len(members):
            clusters.update(dict.fromkeys(members, members))
    return [members for index, members in clusters.items() if index == members[0]]


def _extend_quad(quad: NDArray, quad_points: NDArray, cluster_points: NDArray) -> NDArray:
    """Extend the (4, 2) pixel `quad` along its own axes to enclose the (K, 4, 3) `cluster_points`."""
    bounds = points_to_xyxy(_project_to_quad_frame(cluster_points.reshape(-1, 3), quad_points))
    return quad[0] + xyxy_to_corners(bounds[None])[0] @ (quad[[1, 3]] - quad[0])
