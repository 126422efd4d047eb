"""Task-aligned label assignment (Feng et al., 2021) on a sparse list of candidates."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmtiny.ops.indexing import enumerate_groups
from mmtiny.registry import TASK_UTILS
from mmtiny.utils.cuda import copy_to_device

LOG_EPS = 1e-30
# A million times this is still below the spacing of float32 IoUs.
TIE_BREAK_STEP = 1e-15


@TASK_UTILS.register_module()
class SparseTaskAlignedAssigner:
    """Assigns each box the `topk` anchor points inside it with the highest score^alpha × IoU^beta.

    MMYOLO's assigner allocates (batch, max boxes, topk, anchors) tensors. This one processes only the pairs of a
    box and an anchor point inside it, so its memory is linear in the box count. All shapes depend only on the
    ground truth, so it never synchronizes with the device.
    """

    def __init__(self, topk: int = 10, alpha: float = 0.5, beta: float = 6.0) -> None:
        self.topk = topk
        self.alpha = alpha
        self.beta = beta

    def __call__(
        self, gt_indices: NDArray, anchor_indices: NDArray, scores: Tensor, ious: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Select the positive samples.

        Args:
            gt_indices: (pairs,) each candidate's box, in ascending order.
            anchor_indices: (pairs,) its anchor point, as an index into the flattened batch.
            scores: (pairs,) the predicted probability of the box's class.
            ious: (pairs,) CIoU of the prediction and the box, clamped to [0, 1].

        Returns:
            The indices of each box's top pairs; whether each is positive, which requires the highest IoU among
            the selected pairs of its anchor point; and its target score in [0, 1], which is 0 unless positive.
        """
        device = scores.device
        unique_boxes, pair_counts = np.unique(gt_indices, return_counts=True)
        unique_anchors, cpu_anchor_groups = np.unique(anchor_indices, return_inverse=True)
        cpu_box_groups, ranks = enumerate_groups(pair_counts)
        box_groups = copy_to_device(cpu_box_groups, device)
        anchor_groups = copy_to_device(cpu_anchor_groups, device)
        topk_positions = copy_to_device(np.flatnonzero(ranks < self.topk), device)

        # In log space, because an untrained model's IoUs with small boxes underflow at the sixth power.
        log_scores = scores.clamp(min=LOG_EPS).log()
        alignment = self.alpha * log_scores + self.beta * ious.clamp(min=LOG_EPS).log()
        # The offset exceeds the range of `alignment`, so one sort orders by box and then by alignment.
        group_offset = 1 - (self.alpha + self.beta) * np.log(LOG_EPS)
        selected = (box_groups.double() * group_offset - alignment).argsort(stable=True)[topk_positions]
        box_groups = box_groups[selected]
        alignment = alignment[selected]
        ious = ious[selected]

        tie_breaks = torch.arange(len(selected), dtype=torch.float64, device=device) * TIE_BREAK_STEP
        priorities = ious.double() - tie_breaks
        is_positive = priorities == _compute_group_max(
            anchor_groups[selected], priorities, len(unique_anchors)
        )

        positive_alignment = alignment.where(is_positive, -group_offset)
        max_alignment = _compute_group_max(box_groups, positive_alignment, len(unique_boxes))
        max_ious = _compute_group_max(box_groups, ious * is_positive, len(unique_boxes))
        target_scores = (alignment - max_alignment).exp() * max_ious
        return selected, is_positive, target_scores.where(is_positive, 0)


def _compute_group_max(group_indices: Tensor, values: Tensor, group_count: int) -> Tensor:
    """For each element, the maximum of `values` in its group."""
    maxima = values.new_zeros(group_count).scatter_reduce(
        0, group_indices, values, "amax", include_self=False
    )
    return maxima[group_indices]
