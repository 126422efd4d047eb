"""Adapters for MMDetection's heads, and ignore region support for heads that lack it."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models import dense_heads, roi_heads
from mmengine.structures import InstanceData
from torch import Tensor

from mmtiny.models.dense_heads.base import generate_anchor_points
from mmtiny.registry import MODELS

# This logit has a negligible background loss and, as a constant, no gradient.
IGNORED_LOGIT = -30.0


def mask_ignored_logits(
    logit_maps: Sequence[Tensor],
    strides: Sequence[int],
    batch_gt_instances: Sequence[InstanceData],
    batch_gt_instances_ignore: Sequence[InstanceData | None] | None,
    channels: slice = slice(None),
) -> list[Tensor]:
    """Set `channels` of the (B, C, H, W) logits to `IGNORED_LOGIT` inside ignore regions.

    Anchor points within one stride of a ground-truth box are unchanged.
    """
    regions_by_image = {
        image_index: regions.bboxes
        for image_index, regions in enumerate(batch_gt_instances_ignore or ())
        if regions
    }
    if not regions_by_image:
        return list(logit_maps)
    masked_maps = []
    for logit_map, stride in zip(logit_maps, strides, strict=True):
        anchor_points = generate_anchor_points(logit_map, stride)
        ignore_mask = torch.zeros_like(logit_map, dtype=torch.bool)
        for image_index, regions in regions_by_image.items():
            is_in_region = _is_in_any_box(anchor_points, regions, 0)
            is_near_object = _is_in_any_box(anchor_points, batch_gt_instances[image_index].bboxes, stride)
            ignore_mask[image_index, channels] = (is_in_region & ~is_near_object).view(logit_map.shape[2:])
        masked_maps.append(logit_map.masked_fill(ignore_mask, IGNORED_LOGIT))
    return masked_maps


def _is_in_any_box(points: Tensor, boxes: Tensor, margin: int) -> Tensor:
    is_in_range = (points[:, None] > boxes[:, :2] - margin) & (points[:, None] < boxes[:, 2:] + margin)
    return is_in_range.all(2).any(1)


@MODELS.register_module()
class FCOSHead(dense_heads.FCOSHead):
    """MMDetection's FCOS head with ignore regions."""

    def loss_by_feat(self, class_maps: list[Tensor], *args: Any) -> dict[str, Tensor]:
        *other_outputs, batch_gt_instances, batch_img_metas, batch_gt_instances_ignore = args
        class_maps = mask_ignored_logits(
            class_maps, self.strides, batch_gt_instances, batch_gt_instances_ignore
        )
        return super().loss_by_feat(class_maps, *other_outputs, batch_gt_instances, batch_img_metas)


@MODELS.register_module()
class SSDHead(dense_heads.SSDHead):
    loss_cls = None  # MMDetection's inference reads this attribute, which its SSDHead lacks.


@MODELS.register_module()
class BoxPredictingRoIHead(roi_heads.StandardRoIHead):
    """Trains on masks but predicts only boxes: the masks are unused, and would take gigabytes per tile."""

    def predict(
        self, features: Any, proposals: list[InstanceData], samples: list[Any], rescale: bool = False
    ) -> list[InstanceData]:
        batch_img_metas = [sample.metainfo for sample in samples]
        return self.predict_bbox(features, batch_img_metas, proposals, self.test_cfg, rescale)
