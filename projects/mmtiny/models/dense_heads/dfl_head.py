"""YOLOv8's anchor-free head, with sparse label assignment and losses."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.structures import InstanceData
from numpy.typing import NDArray
from torch import Tensor

from mmtiny.models.dense_heads.base import DenseHead, flatten_feature_maps, generate_anchor_points
from mmtiny.models.layers.conv import apply_per_level, reset_conv_modules
from mmtiny.models.losses.functional import ciou, rotate_center_offsets
from mmtiny.models.task_modules.anchor_reservation import (
    activate_reserved_anchors,
    has_contested_anchors,
    match_reserved_anchors,
)
from mmtiny.models.task_modules.prior_grid import PriorGrid
from mmtiny.ops.boxes import compute_centers, compute_inscribed_squares, expand_to_min_size
from mmtiny.registry import MODELS, TASK_UTILS
from mmtiny.utils.cuda import copy_to_device

# The side of the window around a box's center in which an anchor point is reserved, in finest strides.
RESERVATION_WINDOW = 3

_get_cached_prior_grid = lru_cache(maxsize=8)(PriorGrid)


class PositiveSamples(NamedTuple):
    """Assigned (anchor point, ground-truth box) pairs. Each field has shape (num_positives,).

    `anchor_indices` and `gt_indices` index the flattened batch; `loss_weights` are the normalized target scores.
    """

    anchor_indices: Tensor
    gt_indices: Tensor
    loss_weights: Tensor


class Assignment(NamedTuple):
    """The (anchor point, ground-truth box) pairs that the assigner selected, including those it then rejected.

    Keeping rejected pairs, with a target score of 0, makes every shape independent of the predictions.

    Attributes:
        anchor_indices: (pairs,) indices into the flattened batch.
        grid_indices: (pairs,) the same anchor points, as indices into the `PriorGrid`.
        gt_indices: (pairs,) indices into the concatenated ground truth of the batch.
        gt_labels: (pairs,).
        gt_boxes: (pairs, 4) xyxy, input pixels.
        gt_angles: (pairs,) radians, or None for horizontal boxes.
        is_positive: (pairs,).
        target_scores: (pairs,) in [0, 1].
        reserved_count: The number of trailing pairs that are reserved anchor points.
    """

    anchor_indices: Tensor
    grid_indices: Tensor
    gt_indices: Tensor
    gt_labels: Tensor
    gt_boxes: Tensor
    gt_angles: Tensor | None
    is_positive: Tensor
    target_scores: Tensor
    reserved_count: int


@MODELS.register_module()
class DFLHead(DenseHead):
    """Predicts class scores, and distributions over the distances from each anchor point to a box's four sides.

    Unlike `mmyolo.YOLOv8Head`, it supports ignore regions, passes pixel coordinates to the box loss, computes
    losses in float32, and leaves the batch size factor to the optimizer wrapper.

    Args:
        head_module: The layers: `SpeckHeadModule`, `mmyolo.YOLOv8HeadModule` or a subclass. Its `bins` are the
            support of the distance distributions, in strides; the default is `range(reg_max)`.
        loss_cls: Loss on (anchors, classes) logits and soft targets.
        loss_bbox: Loss on xyxy boxes. They are in pixels, unless the loss has `units = "stride"`.
        loss_dfl: Loss on the distance distributions.
        train_cfg: Contains `assigner`. Three optional keys guarantee small boxes a positive sample. For candidate
            selection, boxes are expanded to `min_box_cells` times the finest stride. The assigner's IoUs are
            clamped to at least `min_iou`. With `reserve_anchors`, a box whose anchor points are all assigned
            to other boxes receives one near its center.
        test_cfg: Contains `score_thr`, `nms_pre`, `nms.iou_threshold` and `max_per_img`; see `PostprocessConfig`.
    """

    def __init__(
        self,
        head_module: dict[str, Any],
        loss_cls: dict[str, Any],
        loss_bbox: dict[str, Any],
        loss_dfl: dict[str, Any],
        train_cfg: dict[str, Any],
        test_cfg: dict[str, Any],
    ) -> None:
        super().__init__()
        self.head_module = MODELS.build(head_module)
        self.loss_cls = MODELS.build(loss_cls)
        self.loss_bbox = MODELS.build(loss_bbox)
        self.loss_dfl = MODELS.build(loss_dfl)
        bins = getattr(self.head_module, "bins", None) or range(self.head_module.reg_max)
        self.register_buffer("bins", torch.tensor(bins, dtype=torch.float32), persistent=False)
        self.assigner = TASK_UTILS.build(train_cfg["assigner"])
        self.min_box_size = train_cfg.get("min_box_cells", 0) * min(self.head_module.featmap_strides)
        self.min_iou = train_cfg.get("min_iou", 0)
        self.reserve_anchors = train_cfg.get("reserve_anchors", False)
        self.test_cfg = test_cfg

    def init_weights(self) -> None:
        # Reset first, so that a head module's `init_cfg` takes precedence.
        reset_conv_modules(self)
        super().init_weights()

    def forward(self, features: Sequence[Tensor]) -> tuple[list[Tensor], ...]:
        """For each level, class logits (B, classes, H, W) and distance logits (B, 4 × bins, H, W)."""
        return (
            apply_per_level(self.head_module.cls_preds, features),
            apply_per_level(self.head_module.reg_preds, features),
        )

    def decode_boxes(self, distance_logits: Tensor, anchor_points: Tensor, strides: Tensor | int) -> Tensor:
        """(..., N, 4) xyxy boxes from (..., N, 4 × bins) logits, (N, 2) anchor points and (N, 1) strides."""
        probabilities = distance_logits.float().unflatten(-1, (4, -1)).softmax(-1)
        distances = (probabilities * self.bins).sum(-1) * strides
        return torch.cat([anchor_points - distances[..., :2], anchor_points + distances[..., 2:]], -1)

    def decode_predictions(self, *outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        class_maps, distance_maps = outputs[:2]
        boxes = []
        for distance_map, stride in zip(distance_maps, self.head_module.featmap_strides, strict=True):
            distance_logits = flatten_feature_maps([distance_map])
            anchor_points = generate_anchor_points(distance_map, stride)
            boxes.append(self.decode_boxes(distance_logits, anchor_points, stride))
        return torch.cat(boxes, 1), flatten_feature_maps(class_maps).float().sigmoid()

    def loss_by_feat(
        self,
        class_maps: Sequence[Tensor],
        distance_maps: Sequence[Tensor],
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict[str, Any]],
        batch_gt_instances_ignore: Sequence[InstanceData | None],
    ) -> dict[str, Tensor]:
        """The three losses, and `unassigned`: the fraction of boxes without a positive sample.

        With the ground truth on the CPU, no step synchronizes with the device.
        """
        gt_boxes = concatenate_boxes(batch_gt_instances, 4)
        losses, _ = self._compute_losses(
            class_maps, distance_maps, batch_gt_instances, batch_gt_instances_ignore, gt_boxes
        )
        return losses

    def _compute_losses(
        self,
        class_maps: Sequence[Tensor],
        distance_maps: Sequence[Tensor],
        batch_gt_instances: Sequence[InstanceData],
        batch_gt_instances_ignore: Sequence[InstanceData | None],
        gt_boxes: NDArray,
        gt_angles: NDArray | None = None,
    ) -> tuple[dict[str, Tensor], PositiveSamples]:
        """`gt_boxes` (N, 4) are the batch's boxes. For oriented boxes they are unrotated, with (N,) `gt_angles`."""
        grid = self._get_prior_grid(class_maps)
        class_logits = flatten_feature_maps(class_maps).flatten(0, 1).float()
        distance_logits = flatten_feature_maps(distance_maps).flatten(0, 1)
        with torch.autocast("cuda" if class_logits.is_cuda else "cpu", enabled=False):
            assignment = self._assign_targets(
                grid, class_logits, distance_logits, batch_gt_instances, gt_boxes, gt_angles
            )
            target_scores = assignment.target_scores
            avg_factor = target_scores.sum().clamp(min=1)
            class_targets = torch.zeros_like(class_logits)
            flat_indices = assignment.anchor_indices * class_logits.shape[1] + assignment.gt_labels
            class_targets.view(-1).index_add_(0, flat_indices, target_scores)
            class_weights = self._compute_class_weights(
                grid, class_logits, assignment, batch_gt_instances_ignore
            )
            positive_counts = class_logits.new_zeros(len(gt_boxes))
            positive_counts.index_add_(0, assignment.gt_indices, assignment.is_positive.float())

            assigned_logits = distance_logits.index_select(0, assignment.anchor_indices).float()
            anchor_points = grid.centers[assignment.grid_indices]
            strides = grid.strides[assignment.grid_indices]
            target_boxes = assignment.gt_boxes
            pred_boxes = self.decode_boxes(assigned_logits, anchor_points, strides)
            if assignment.gt_angles is not None:
                pred_boxes = rotate_center_offsets(pred_boxes, target_boxes, assignment.gt_angles)
            distances = torch.cat(
                [anchor_points - target_boxes[:, :2], target_boxes[:, 2:] - anchor_points], 1
            )
            unit = strides if getattr(self.loss_bbox, "units", "pixels") == "stride" else 1.0
            losses = {
                "loss_cls": self.loss_cls(
                    class_logits, class_targets, weight=class_weights, avg_factor=avg_factor
                ),
                "loss_bbox": self.loss_bbox(
                    pred_boxes / unit, target_boxes / unit, weight=target_scores, avg_factor=avg_factor
                ),
                "loss_dfl": self._compute_dfl_loss(
                    assigned_logits, distances / strides, target_scores, avg_factor
                ),
                "unassigned": (positive_counts == 0).sum() / max(len(gt_boxes), 1),
            }
        loss_weights = target_scores / avg_factor
        return losses, PositiveSamples(assignment.anchor_indices, assignment.gt_indices, loss_weights)

    @torch.no_grad()
    def _assign_targets(
        self,
        grid: PriorGrid,
        class_logits: Tensor,
        distance_logits: Tensor,
        batch_gt_instances: Sequence[InstanceData],
        gt_boxes: NDArray,
        gt_angles: NDArray | None,
    ) -> Assignment:
        """Run label assignment on (B × anchors, C) logits."""
        device = class_logits.device
        # The inscribed square approximates the object's interior at any angle.
        candidate_regions = gt_boxes if gt_angles is None else compute_inscribed_squares(gt_boxes)
        image_indices = get_image_indices(batch_gt_instances)
        cpu_gt_indices, cpu_anchor_indices = self._find_candidates(grid, candidate_regions, image_indices)
        candidate_count = len(cpu_gt_indices)
        if self.reserve_anchors and has_contested_anchors(cpu_gt_indices, cpu_anchor_indices, len(gt_boxes)):
            reserved_boxes, reserved_anchors = self._find_reserved_anchors(grid, gt_boxes, image_indices)
            cpu_gt_indices = np.concatenate([cpu_gt_indices, reserved_boxes])
            cpu_anchor_indices = np.concatenate([cpu_anchor_indices, reserved_anchors])
        reserved_count = len(cpu_gt_indices) - candidate_count

        gt_labels = torch.cat([instances.labels for instances in batch_gt_instances]).cpu().numpy()
        gt_indices = copy_to_device(cpu_gt_indices, device)
        anchor_indices = copy_to_device(cpu_anchor_indices, device)
        grid_indices = copy_to_device(cpu_anchor_indices % len(grid), device)
        labels = copy_to_device(gt_labels[cpu_gt_indices], device)
        boxes = copy_to_device(gt_boxes[cpu_gt_indices], device)
        angles = None if gt_angles is None else copy_to_device(gt_angles[cpu_gt_indices], device)

        pred_boxes = self.decode_boxes(
            distance_logits[anchor_indices], grid.centers[grid_indices], grid.strides[grid_indices]
        )
        if angles is not None:
            pred_boxes = rotate_center_offsets(pred_boxes, boxes, angles)
        scores = class_logits[anchor_indices, labels].sigmoid()
        ious = ciou(pred_boxes, boxes).clamp(self.min_iou, 1)
        candidates = slice(candidate_count)
        selected, is_positive, target_scores = self.assigner(
            cpu_gt_indices[candidates], cpu_anchor_indices[candidates], scores[candidates], ious[candidates]
        )
        if reserved_count:
            reserved = torch.arange(candidate_count, len(cpu_gt_indices), device=device)
            selected = torch.cat([selected, reserved])
            is_positive = activate_reserved_anchors(
                gt_indices[selected],
                anchor_indices[selected],
                is_positive,
                copy_to_device(image_indices, device),
                len(class_logits),
            )
            target_scores = torch.cat([target_scores, ious[reserved]]) * is_positive
        return Assignment(
            anchor_indices=anchor_indices[selected],
            grid_indices=grid_indices[selected],
            gt_indices=gt_indices[selected],
            gt_labels=labels[selected],
            gt_boxes=boxes[selected],
            gt_angles=None if angles is None else angles[selected],
            is_positive=is_positive,
            target_scores=target_scores,
            reserved_count=reserved_count,
        )

    def _compute_class_weights(
        self,
        grid: PriorGrid,
        class_logits: Tensor,
        assignment: Assignment,
        batch_gt_instances_ignore: Sequence[InstanceData | None],
    ) -> Tensor:
        """(B × anchors, 1) class loss weights: 0 for unassigned anchor points in ignore regions, otherwise 1."""
        regions = concatenate_boxes(batch_gt_instances_ignore, 4)
        _, ignored_indices = self._find_candidates(
            grid, regions, get_image_indices(batch_gt_instances_ignore)
        )
        anchor_indices = assignment.anchor_indices
        weights = torch.ones_like(class_logits[:, :1])
        weights.index_fill_(0, copy_to_device(ignored_indices, weights.device), 0)
        weights.index_fill_(0, anchor_indices[: len(anchor_indices) - assignment.reserved_count], 1)
        if assignment.reserved_count:  # An active reserved anchor point may lie in an ignore region.
            weights.index_add_(0, anchor_indices, assignment.is_positive[:, None].float()).clamp_(max=1)
        return weights

    def _compute_dfl_loss(
        self, distance_logits: Tensor, target_distances: Tensor, weights: Tensor, avg_factor: Tensor
    ) -> Tensor:
        """`target_distances` (N, 4) are from each anchor point to its box's sides, in strides."""
        bin_count = len(self.bins)
        interval_fractions = (target_distances.reshape(-1, 1) - self.bins[:-1]) / self.bins.diff()
        fractional_bin_indices = interval_fractions.clamp(0, 1).sum(1)
        return self.loss_dfl(
            distance_logits.reshape(-1, bin_count),
            fractional_bin_indices.clamp(max=bin_count - 1.01),
            weight=weights[:, None].expand(-1, 4).flatten(),
            avg_factor=4 * avg_factor,
        )

    def _get_prior_grid(self, feature_maps: Sequence[Tensor]) -> PriorGrid:
        sizes_hw = tuple(tuple(feature_map.shape[2:]) for feature_map in feature_maps)
        strides = tuple(self.head_module.featmap_strides)
        return _get_cached_prior_grid(sizes_hw, strides, feature_maps[0].device)

    def _find_candidates(
        self, grid: PriorGrid, boxes: NDArray, image_indices: NDArray
    ) -> tuple[NDArray, NDArray]:
        """(pairs,) indices of each (N, 4) box and of the anchor points inside it, in the flattened batch."""
        box_indices, grid_indices = grid.find_anchors_in_boxes(expand_to_min_size(boxes, self.min_box_size))
        return box_indices, grid_indices + image_indices[box_indices] * len(grid)

    def _find_reserved_anchors(
        self, grid: PriorGrid, boxes: NDArray, image_indices: NDArray
    ) -> tuple[NDArray, NDArray]:
        """A distinct anchor point near the center of each (N, 4) box, in the format of `_find_candidates`."""
        box_centers = compute_centers(boxes)
        window_size = RESERVATION_WINDOW * min(self.head_module.featmap_strides)
        windows = expand_to_min_size(np.tile(box_centers, 2), window_size)
        box_indices, anchor_indices = grid.find_anchors_in_boxes(windows)
        distances = np.linalg.norm(grid.cpu_centers[anchor_indices] - box_centers[box_indices], axis=1)
        anchor_indices += image_indices[box_indices] * len(grid)
        matches = match_reserved_anchors(box_indices, anchor_indices, distances)
        return box_indices[matches], anchor_indices[matches]


def get_image_indices(batch: Sequence[InstanceData | None]) -> NDArray:
    """(N,) the image index of each box of the batch."""
    return np.repeat(np.arange(len(batch)), [len(instances or ()) for instances in batch])


def concatenate_boxes(batch: Sequence[InstanceData | None], column_count: int) -> NDArray:
    """(N, column_count) float32: the `bboxes` of all images of the batch."""
    boxes_per_image = [
        np.zeros((0, column_count)) if instances is None else instances.bboxes.cpu().numpy()
        for instances in batch
    ]
    return np.concatenate(boxes_per_image, dtype=np.float32)
