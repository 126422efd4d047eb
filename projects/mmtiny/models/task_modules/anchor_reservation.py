"""Guarantees a positive sample to each box, even when boxes compete for the same anchor points."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

UNMATCHED_COST = 1e6


def has_contested_anchors(box_indices: NDArray, anchor_indices: NDArray, box_count: int) -> bool:
    """Whether the (pairs,) candidates can leave one of `box_count` boxes without a positive sample."""
    return len(np.unique(box_indices)) < box_count or len(np.unique(anchor_indices)) < len(anchor_indices)


def match_reserved_anchors(box_indices: NDArray, anchor_indices: NDArray, distances: NDArray) -> NDArray:
    """Indices of the (pairs,) candidates in a maximum matching of boxes to anchor points, with minimum distance."""
    from scipy.sparse import coo_array  # Inference does not need SciPy's graph module.
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    boxes, rows = np.unique(box_indices, return_inverse=True)
    anchors, columns = np.unique(anchor_indices, return_inverse=True)
    # One dummy column per box keeps the matching feasible where boxes outnumber anchor points.
    dummies = np.arange(len(boxes))
    costs = np.concatenate([np.round(16 * distances) + 1, np.full(len(boxes), UNMATCHED_COST)])
    coordinates = np.concatenate([rows, dummies]), np.concatenate([columns, len(anchors) + dummies])
    graph = coo_array((costs, coordinates), shape=(len(boxes), len(anchors) + len(boxes)))
    matched_columns = min_weight_full_bipartite_matching(graph.tocsr())[1]
    return np.flatnonzero(matched_columns[rows] == columns)


def activate_reserved_anchors(
    box_indices: Tensor, anchor_indices: Tensor, is_positive: Tensor, image_indices: Tensor, anchor_count: int
) -> Tensor:
    """Give each box without a positive sample its reserved anchor point. No step synchronizes with the device.

    Args:
        box_indices: (pairs + reserved,) the assigner's pairs, followed by at most one reserved pair per box.
        anchor_indices: (pairs + reserved,) indices below `anchor_count`, unique across the batch.
        is_positive: (pairs,) the assigner's result.
        image_indices: (boxes,) the image of each box.

    Returns:
        (pairs + reserved,) whether each pair is positive.
    """
    sizes = [len(is_positive), len(box_indices) - len(is_positive)]
    assigned_boxes, reserved_boxes = box_indices.split(sizes)
    assigned_anchors, reserved_anchors = anchor_indices.split(sizes)

    def reduce_any(indices: Tensor, mask: Tensor, size: int) -> Tensor:
        return torch.zeros(size, device=mask.device).index_add_(0, indices, mask.float()) > 0

    def find_unassigned(positive_mask: Tensor) -> Tensor:
        return ~reduce_any(assigned_boxes, positive_mask, len(image_indices))[reserved_boxes]

    def remove_displaced(active_mask: Tensor) -> Tensor:
        return is_positive & ~reduce_any(reserved_anchors, active_mask, anchor_count)[assigned_anchors]

    is_active = find_unassigned(is_positive)
    # If that takes another box's only anchor point, all boxes of the image use their reserved ones.
    is_displaced = find_unassigned(remove_displaced(is_active)) & ~is_active
    reserved_images = image_indices[reserved_boxes]
    is_active |= reduce_any(reserved_images, is_displaced, anchor_count)[reserved_images]
    return torch.cat([remove_displaced(is_active), is_active])
