"""Greedy matching of detections to ground truth, vectorized over a whole dataset."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmtiny.metrics.instance_table import InstanceTable
from mmtiny.metrics.protocols import IOU_THRESHOLDS, AreaRange, EvaluationProtocol
from mmtiny.ops.boxes import compute_box_intersections, compute_centers
from mmtiny.ops.indexing import enumerate_groups
from mmtiny.ops.polygons import compute_polygon_intersections
from mmtiny.ops.rotated_boxes import compute_intersection_areas
from mmtiny.structures.instances import ANY_CLASS, IgnoreType, Instances

# Assignments of the detections that are not true positives. A true positive has its ground-truth index.
FALSE_POSITIVE = -1
IGNORED = -2
PAIRS_PER_CHUNK = 200_000


class OverlapPairs(NamedTuple):
    """(Detection, ground truth) pairs. An overlap is IoU or, with an ignore region, intersection over detection."""

    detection_indices: NDArray
    gt_indices: NDArray
    overlaps: NDArray

    def select_pairs(self, indices: NDArray) -> OverlapPairs:
        return OverlapPairs(*(column[indices] for column in self))


class MatchResult:
    """The assignment of a dataset's detections to its ground truth, both given per image.

    Attributes:
        detections: Sorted by class, then by descending score. Ties keep the order of the images.
        class_slices: The rows of `detections` for each class.
        pairs: All pairs that overlap by at least the lowest IoU threshold, regardless of class.
    """

    def __init__(
        self,
        ground_truth: Sequence[Instances],
        detections: Sequence[Instances],
        class_count: int,
        protocol: EvaluationProtocol,
        oriented: bool,
    ) -> None:
        self.image_count = len(ground_truth)
        self.class_count = class_count
        self.protocol = protocol
        self.ground_truth = InstanceTable.from_instances(
            ground_truth, oriented, protocol, is_ground_truth=True
        )
        self.detections = self._sort_and_limit_detections(
            InstanceTable.from_instances(detections, oriented, protocol, is_ground_truth=False)
        )
        starts = np.searchsorted(self.detections.labels, np.arange(class_count + 1)).tolist()
        self.class_slices = [slice(starts[label], starts[label + 1]) for label in range(class_count)]
        self.pairs = OverlapPairs(*map(np.concatenate, zip(*self._iter_overlap_chunks(), strict=True)))
        self._candidates = self._rank_same_class_pairs()

    @cached_property
    def assignments(self) -> NDArray:
        """`compute_assignments` for the protocol's area range."""
        return self.compute_assignments()

    def get_required_mask(self, area_range: AreaRange | None = None) -> NDArray:
        """Return which ground truth counts toward recall. `area_range` defaults to the protocol's."""
        in_range = self.ground_truth.is_in_area_range(area_range or self.protocol.area_range)
        return (self.ground_truth.ignore_types == IgnoreType.NONE) & in_range

    def compute_assignments(self, area_range: AreaRange | None = None) -> NDArray:
        """Return (IoU thresholds, detections): the matched row of `ground_truth`, `FALSE_POSITIVE` or `IGNORED`.

        Args:
            area_range: Ground truth and false positives outside it are ignored. Defaults to the protocol's.
        """
        protocol = self.protocol
        area_range = area_range or protocol.area_range
        is_required = self.get_required_mask(area_range)
        ignore_types = self.ground_truth.ignore_types
        is_region = ignore_types == IgnoreType.REGION
        is_reusable = ignore_types != IgnoreType.NONE if protocol.reuse_ignored else is_region
        is_low_priority = ~is_required if protocol.match_next_best else is_region

        sort_keys = 2 * self._candidates.detection_indices + is_low_priority[self._candidates.gt_indices]
        order = np.argsort(sort_keys, kind="stable")
        detection_indices, gt_indices, overlaps = self._candidates.select_pairs(order)

        unmatched = np.where(self.detections.is_in_area_range(area_range), FALSE_POSITIVE, IGNORED)
        assignments = np.tile(unmatched.astype(np.int32), (len(IOU_THRESHOLDS), 1))
        for assignment, threshold in zip(assignments, IOU_THRESHOLDS, strict=True):
            is_eligible = overlaps > threshold if protocol.strict_iou_threshold else overlaps >= threshold
            eligible = np.flatnonzero(is_eligible)
            if not protocol.match_next_best:
                eligible = eligible[_is_first_occurrence(detection_indices[eligible])]
            rounds = _match_greedily(detection_indices[eligible], gt_indices[eligible], is_reusable)
            for matched_detections, matched_gt in rounds:
                assignment[matched_detections] = np.where(is_required[matched_gt], matched_gt, IGNORED)
        return assignments

    def _sort_and_limit_detections(self, table: InstanceTable) -> InstanceTable:
        class_count = self.class_count
        if len(table) and not 0 <= table.labels.min() <= table.labels.max() < class_count:
            raise ValueError(
                f"detections have labels {table.labels.min()} to {table.labels.max()}, "
                f"but class_count is {class_count}"
            )
        order = np.argsort(-table.scores, kind="stable")
        if limit := self.protocol.max_detections_per_image:
            order = order[_rank_within_groups(table.image_indices[order]) < limit]
        if limit := self.protocol.max_detections_per_class:
            image_class_keys = table.image_indices * class_count + table.labels
            order = order[_rank_within_groups(image_class_keys[order]) < limit]
        labels = table.labels[order].astype(np.min_scalar_type(class_count))  # NumPy radix-sorts small types.
        return table[order[np.argsort(labels, kind="stable")]]

    def _rank_same_class_pairs(self) -> OverlapPairs:
        """Return the pairs whose classes agree, sorted by detection and then by descending overlap."""
        gt_labels = self.ground_truth.labels[self.pairs.gt_indices]
        detection_labels = self.detections.labels[self.pairs.detection_indices]
        is_same_class = (gt_labels == detection_labels) | (gt_labels == ANY_CLASS)
        pairs = self.pairs.select_pairs(np.flatnonzero(is_same_class))
        # At equal overlap, COCO matches the last ground truth and the other protocols the first.
        tie_breakers = -pairs.gt_indices if self.protocol.match_next_best else pairs.gt_indices
        return pairs.select_pairs(np.lexsort((tie_breakers, -pairs.overlaps, pairs.detection_indices)))

    def _iter_overlap_chunks(self) -> Iterator[OverlapPairs]:
        """Yield `pairs` in chunks.

        An overlap of 0.5 implies that the detection's center is inside the ground-truth box, so a binary search
        on x limits the pairs to test.
        """
        ground_truth = self.ground_truth
        detections = self.detections
        yield OverlapPairs(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))
        if not len(ground_truth):
            return
        center_x, center_y = compute_centers(detections.boxes).T
        search_boxes = ground_truth.boxes + np.array([-1e-6, -1e-6, 1e-6, 1e-6])
        if self.protocol.exact_quads and detections.is_oriented:
            # The center of an asymmetric quad can lie outside an object that contains half of it.
            sizes_wh = ground_truth.boxes[:, 2:] - ground_truth.boxes[:, :2]
            search_boxes += np.hstack([-sizes_wh, sizes_wh])
        min_x = search_boxes[:, ::2].min() - 1
        max_x = search_boxes[:, ::2].max() + 1

        def compute_sort_keys(image_indices: NDArray, x: NDArray) -> NDArray:
            return 2 * image_indices + (x.clip(min_x, max_x) - min_x) / (max_x - min_x)

        detection_keys = compute_sort_keys(detections.image_indices, center_x)
        order = np.argsort(detection_keys)
        sorted_keys = detection_keys[order]
        left_keys = compute_sort_keys(ground_truth.image_indices, search_boxes[:, 0])
        right_keys = compute_sort_keys(ground_truth.image_indices, search_boxes[:, 2])
        starts = np.searchsorted(sorted_keys, left_keys)
        pair_counts = np.maximum(np.searchsorted(sorted_keys, right_keys, "right") - starts, 0)
        chunk_starts = np.flatnonzero(np.diff(pair_counts.cumsum() // PAIRS_PER_CHUNK)) + 1
        for chunk in np.split(np.arange(len(ground_truth)), chunk_starts):
            chunk_indices, offsets = enumerate_groups(pair_counts[chunk])
            gt_indices = chunk[chunk_indices]
            detection_indices = order[starts[gt_indices] + offsets]
            y = center_y[detection_indices]
            is_inside = (search_boxes[gt_indices, 1] <= y) & (y <= search_boxes[gt_indices, 3])
            pairs = self._compute_overlaps(detection_indices[is_inside], gt_indices[is_inside])
            yield pairs.select_pairs(pairs.overlaps >= IOU_THRESHOLDS[0])

    def _compute_overlaps(self, detection_indices: NDArray, gt_indices: NDArray) -> OverlapPairs:
        ground_truth = self.ground_truth
        detections = self.detections
        if detections.is_oriented:
            quads = detections.quads[detection_indices]
            if self.protocol.exact_quads:
                intersections = compute_polygon_intersections(quads, ground_truth.quads[gt_indices])
            else:
                intersections = compute_intersection_areas(quads, ground_truth.quads[gt_indices])
        else:
            boxes = detections.boxes[detection_indices]
            intersections = compute_box_intersections(boxes, ground_truth.boxes[gt_indices])
        is_region = ground_truth.ignore_types[gt_indices] == IgnoreType.REGION
        gt_only_areas = np.where(is_region, 0, ground_truth.iou_areas[gt_indices] - intersections)
        unions = detections.iou_areas[detection_indices] + gt_only_areas
        return OverlapPairs(detection_indices, gt_indices, intersections / np.maximum(unions, 1e-300))


def _match_greedily(
    detection_indices: NDArray, gt_indices: NDArray, is_reusable: NDArray
) -> Iterator[tuple[NDArray, NDArray]]:
    """Yield matched (detection indices, ground-truth indices) in rounds, with the result of a sequential greedy loop.

    The pairs are sorted by detection, highest score first, and then by preference. Each round matches every
    detection whose preferred ground truth is not a candidate of a higher-scoring one.
    """
    while len(detection_indices):
        top_detections = np.full(len(is_reusable), detection_indices[-1] + 1)
        np.minimum.at(top_detections, gt_indices, detection_indices)
        is_preferred = _is_first_occurrence(detection_indices)
        is_available = is_reusable[gt_indices] | (top_detections[gt_indices] == detection_indices)
        is_match = is_preferred & is_available
        yield detection_indices[is_match], gt_indices[is_match]

        is_gt_matched = np.zeros(len(is_reusable), bool)
        is_gt_matched[gt_indices[is_match]] = True
        is_detection_matched = is_match[is_preferred][is_preferred.cumsum() - 1]
        keep_mask = ~is_detection_matched & (is_reusable | ~is_gt_matched)[gt_indices]
        detection_indices = detection_indices[keep_mask]
        gt_indices = gt_indices[keep_mask]


def _is_first_occurrence(sorted_keys: NDArray) -> NDArray:
    return np.diff(sorted_keys, prepend=-1) != 0


def _rank_within_groups(keys: NDArray) -> NDArray:
    """Return, for each key, the number of equal keys before it."""
    _, group_sizes = np.unique(keys, return_counts=True)
    _, sorted_ranks = enumerate_groups(group_sizes)
    ranks = np.empty(len(keys), np.int64)
    ranks[np.argsort(keys, kind="stable")] = sorted_ranks
    return ranks
