"""`DFLHead` for oriented boxes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmtiny.models.dense_heads.base import flatten_feature_maps
from mmtiny.models.dense_heads.dfl_head import DFLHead, concatenate_boxes
from mmtiny.models.layers.conv import apply_per_level, build_conv_bn_act, build_output_conv
from mmtiny.ops.rotated_boxes import encode_angles, rbox_to_unrotated_xyxy
from mmtiny.registry import MODELS
from mmtiny.utils.cuda import copy_to_device

# The loss weight of the 2θ phases rises linearly from 0 for a square to 1 at this aspect ratio.
FULL_WEIGHT_ASPECT_RATIO = 1.5


@MODELS.register_module()
class OrientedDFLHead(DFLHead):
    """Predicts each rotated box as an unrotated box and the phases of `encode_angles`.

    Label assignment and box losses are therefore those of `DFLHead`. The ground truth is (N, 5) rotated boxes.

    Args:
        angle_width: Channels of the angle branch's two 3×3 convolutions; 0 leaves only its 1×1 output layer.
        angle_weight: Weight of the L1 loss on the phases.
    """

    def __init__(self, angle_width: int = 0, angle_weight: float = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.angle_weight = angle_weight
        self.angles = nn.ModuleDict()
        strides = self.head_module.featmap_strides
        for stride, in_channels in zip(strides, self.head_module.in_channels, strict=True):
            branch = nn.Sequential()
            if angle_width:
                branch.append(build_conv_bn_act(in_channels, angle_width, 3))
                branch.append(build_conv_bn_act(angle_width, angle_width, 3))
            branch.append(build_output_conv(angle_width or in_channels, torch.zeros(4)))
            self.angles[f"stride{stride}"] = branch

    def forward(self, features: Sequence[Tensor]) -> tuple[list[Tensor], ...]:
        """The outputs of `DFLHead`, followed by each level's phases (B, 4, H, W)."""
        phase_maps = apply_per_level(self.angles.values(), features)
        return *super().forward(features), phase_maps

    def loss_by_feat(  # type: ignore[override]
        self,
        class_maps: Sequence[Tensor],
        distance_maps: Sequence[Tensor],
        phase_maps: Sequence[Tensor],
        batch_gt_instances: Sequence[InstanceData],
        batch_img_metas: Sequence[dict[str, Any]],
        batch_gt_instances_ignore: Sequence[InstanceData | None],
    ) -> dict[str, Tensor]:
        gt_rboxes = concatenate_boxes(batch_gt_instances, 5)
        long_sides, short_sides, angles = gt_rboxes[:, 2:].T
        losses, positives = self._compute_losses(
            class_maps,
            distance_maps,
            batch_gt_instances,
            batch_gt_instances_ignore,
            rbox_to_unrotated_xyxy(gt_rboxes),
            angles,
        )
        aspect_ratios = long_sides / np.maximum(short_sides, 1e-3)
        phase_weights = np.ones((len(angles), 4), np.float32)
        phase_weights[:, :2] = np.minimum((aspect_ratios - 1) / (FULL_WEIGHT_ASPECT_RATIO - 1), 1)[:, None]
        phases = flatten_feature_maps(phase_maps).flatten(0, 1)
        pred_phases = phases.index_select(0, positives.anchor_indices).float()
        target_phases = copy_to_device(encode_angles(angles), phases.device)[positives.gt_indices]
        weights = copy_to_device(phase_weights, phases.device)[positives.gt_indices]
        errors = ((pred_phases - target_phases).abs() * weights).sum(1)
        return losses | {"loss_angle": self.angle_weight * (errors * positives.loss_weights).sum()}

    def decode_predictions(self, *outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        class_maps, distance_maps, phase_maps = outputs
        boxes, scores = super().decode_predictions(class_maps, distance_maps)
        return torch.cat([boxes, flatten_feature_maps(phase_maps).float()], 2), scores
