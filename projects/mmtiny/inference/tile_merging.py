"""Merging the detections of overlapping tiles, so that each object has one complete box.

Detections are the arrays of `structures.detection_array`. A tile keeps the detections centered in its core. NMS
removes the duplicates at tile boundaries, and the fragments of an object longer than the overlap are joined.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mmtiny.inference.tiling import BOUNDARY_MARGIN_PX, Tile
from mmtiny.ops.boxes import (
    box_iou,
    compute_box_intersections,
    compute_centers,
    intersect_boxes,
    points_to_xyxy,
    rbox_to_corners,
)
from mmtiny.ops.nms import batched_nms
from mmtiny.ops.rotated_boxes import polygons_to_rboxes, quad_iou
from mmtiny.structures.detection_array import (
    BOX_COLUMNS,
    LABEL_COLUMN,
    QUAD_COLUMNS,
    SCORE_COLUMN,
    get_quads,
    is_oriented,
    transform_detections,
)

# A box that ends within this distance of a tile's inner edge, in input pixels, is truncated by it.
TRUNCATION_MARGIN_PX = 8
# The minimum IoU of two fragments of one object, within the overlap of their tiles.
MIN_FRAGMENT_IOU = 0.5
# The fragments of a diagonal object overlap little, so this minimum applies if they are truncated on opposite sides.
MIN_CROSSING_IOU = 0.05
OPPOSITE_SIDES = [2, 3, 0, 1]


def filter_to_tile_core(tile: Tile, detections: NDArray) -> NDArray:
    """Map `detections` from input pixels to image pixels, and keep those centered in the tile's core."""
    detections = transform_detections(detections, tile.inverse_scale_xy, tile.window[:2])
    centers = compute_centers(detections[:, BOX_COLUMNS])
    return detections[((centers >= tile.core[:2]) & (centers < tile.core[2:])).all(1)]


def merge_tile_detections(
    tiles: Sequence[Tile], tile_detections: Sequence[NDArray], iou_threshold: float
) -> NDArray:
    """Return one image's detections by descending score, from each tile's output of `filter_to_tile_core`."""
    if len(tiles) == 1:
        return tile_detections[0]
    margin = 2 * BOUNDARY_MARGIN_PX * max(tiles[0].inverse_scale_xy)
    interior_detections = []
    boundary_detections = []
    for tile, detections in zip(tiles, tile_detections, strict=True):
        boundary_mask = _compute_edge_mask(detections, np.array(tile.core), margin).any(1)
        interior_detections.append(detections[~boundary_mask])
        boundary_detections.append(detections[boundary_mask])
    merger = _BoundaryMerger(tiles, boundary_detections)
    merger.join_fragments()
    merger.suppress_duplicates(iou_threshold)
    merged = np.concatenate([*interior_detections, merger.detections[merger.keep_mask]])
    return merged[np.argsort(-merged[:, SCORE_COLUMN], kind="stable")]


def _compute_edge_mask(detections: NDArray, regions: NDArray, margin: float) -> NDArray:
    """(N, 4): whether each box side is within `margin` of, or beyond, the same side of its xyxy region."""
    return np.hstack(
        [detections[:, :2] - margin < regions[..., :2], detections[:, 2:4] + margin > regions[..., 2:]]
    )


def _set_enclosing_box(detection: NDArray, fragments: NDArray) -> None:
    """Set the box of `detection`, in place, to the smallest one of its type that encloses `fragments`."""
    detection[BOX_COLUMNS] = points_to_xyxy(fragments[:, BOX_COLUMNS].reshape(-1, 2))
    if is_oriented(fragments):
        rboxes = polygons_to_rboxes([get_quads(fragments).reshape(-1, 2)])
        detection[QUAD_COLUMNS] = rbox_to_corners(rboxes).ravel()


class _BoundaryMerger:
    """Merges the detections near tile boundaries. Comparing only adjacent tiles keeps the time linear.

    Attributes:
        detections: The N detections of all tiles.
        keep_mask: (N,) False for the detections that were merged or suppressed.
    """

    def __init__(self, tiles: Sequence[Tile], tile_detections: Sequence[NDArray]) -> None:
        counts = [len(detections) for detections in tile_detections]
        self.detections = np.concatenate(tile_detections)
        self.keep_mask = np.ones(len(self.detections), bool)
        self._tile_indices = np.repeat(np.arange(len(tiles)), counts)
        self._indices_by_tile = np.split(np.arange(len(self.detections)), np.cumsum(counts)[:-1])
        self._windows = np.array([tile.window for tile in tiles])
        cores = np.array([tile.core for tile in tiles])
        inner_edges = np.where(np.isfinite(cores), self._windows, cores)
        margin = TRUNCATION_MARGIN_PX * max(tiles[0].inverse_scale_xy)
        self._truncated_sides = _compute_edge_mask(self.detections, inner_edges[self._tile_indices], margin)

    def suppress_duplicates(self, iou_threshold: float) -> None:
        for tile_index in range(len(self._windows)):
            indices = self._find_detections_in_window(tile_index)
            self.keep_mask[indices] = False
            self.keep_mask[indices[batched_nms(self.detections[indices], iou_threshold)]] = True

    def join_fragments(self) -> None:
        """Give the highest-scoring fragment of each truncated object the complete box, and drop the others."""
        scores = self.detections[:, SCORE_COLUMN]
        labels = self.detections[:, LABEL_COLUMN]
        tile_indices = self._tile_indices
        truncated_mask = np.asarray(self._truncated_sides.any(1))
        unassigned_mask = np.ones(len(scores), bool)
        neighbors_by_tile = {
            tile_index: self._find_detections_in_window(tile_index)
            for tile_index in set(tile_indices[truncated_mask].tolist())
        }
        for seed in sorted(np.flatnonzero(truncated_mask).tolist(), key=lambda index: -scores[index]):
            if not unassigned_mask[seed]:
                continue
            unassigned_mask[seed] = False
            fragments = [seed]
            for fragment in fragments:  # A breadth-first search: the list grows during the loop.
                if not truncated_mask[fragment]:
                    continue
                neighbors = neighbors_by_tile[tile_indices[fragment]]
                candidates = neighbors[unassigned_mask[neighbors] & (labels[neighbors] == labels[fragment])]
                ious = self._compute_fragment_iou(fragment, candidates)
                order = np.argsort(-ious * scores[candidates])
                for candidate in candidates[order[: np.count_nonzero(ious)]]:
                    if tile_indices[candidate] not in tile_indices[fragments]:
                        fragments.append(candidate)
                        unassigned_mask[candidate] = False
            fragments.sort(key=lambda index: -scores[index])
            complete = [fragment for fragment in fragments if not truncated_mask[fragment]]
            _set_enclosing_box(self.detections[fragments[0]], self.detections[complete[:1] or fragments])
            self.keep_mask[fragments[1:]] = False

    def _find_detections_in_window(self, tile_index: int) -> NDArray:
        """The indices of the kept detections, of this tile and adjacent ones, that intersect the tile's window."""
        window = self._windows[tile_index]
        overlapping_tiles = np.flatnonzero(compute_box_intersections(window, self._windows))
        indices = np.concatenate([self._indices_by_tile[index] for index in overlapping_tiles])
        in_window_mask = compute_box_intersections(window, self.detections[indices, BOX_COLUMNS]) > 0
        return indices[self.keep_mask[indices] & in_window_mask]

    def _compute_fragment_iou(self, fragment: int, candidates: NDArray) -> NDArray:
        """The IoU with each candidate within the overlap of their tiles; 0 where it is a different object."""
        overlaps = intersect_boxes(
            self._windows[self._tile_indices[fragment]], self._windows[self._tile_indices[candidates]]
        )
        fragment_boxes = intersect_boxes(self.detections[fragment, BOX_COLUMNS], overlaps)
        candidate_boxes = intersect_boxes(self.detections[candidates, BOX_COLUMNS], overlaps)
        ious = box_iou(fragment_boxes, candidate_boxes)
        if is_oriented(self.detections):
            # Adjacent diagonal objects have similar horizontal boxes, so their oriented boxes must overlap too.
            fragment_quads = get_quads(self.detections[np.full_like(candidates, fragment)])
            ious *= quad_iou(get_quads(self.detections[candidates]), fragment_quads) > MIN_CROSSING_IOU
        opposite_sides = self._truncated_sides[candidates][:, OPPOSITE_SIDES]
        crossing_mask = (self._truncated_sides[fragment] & opposite_sides).any(1)
        return np.where(ious > np.where(crossing_mask, MIN_CROSSING_IOU, MIN_FRAGMENT_IOU), ious, 0)
