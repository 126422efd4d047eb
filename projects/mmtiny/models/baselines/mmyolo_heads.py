"""Adapters that give the upstream YOLO heads ignore regions, batch-mean losses and the `DenseHead` interface."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import torch
from mmdet.models import dense_heads as mmdet_heads
from mmengine import MessageHub
from mmengine.dist import get_world_size
from mmyolo.models import backbones, dense_heads
from mmyolo.models.task_modules.assigners import BatchTaskAlignedAssigner
from torch import Tensor, nn

from mmtiny.models.baselines.mmdet_heads import mask_ignored_logits
from mmtiny.models.dense_heads.base import DenseHead, flatten_feature_maps, generate_anchor_points
from mmtiny.models.layers.conv import build_conv_bn_act
from mmtiny.registry import MODELS, TASK_UTILS

# YOLOv5's loss weights are defined for this class count and input area.
COCO_CLASS_COUNT = 80
COCO_INPUT_AREA = 640 * 640


def _flatten_priors(output_map: Tensor, value_count: int) -> Tensor:
    """Reshape (B, priors × value_count, H, W) to float32 (B, H × W × priors, value_count)."""
    return flatten_feature_maps([output_map]).float().unflatten(2, (-1, value_count)).flatten(1, 2)


def _generate_priors(head: Any, level: int, output_map: Tensor) -> Tensor:
    """A level's anchor boxes (H × W × priors, 4) or points (H × W, 2), equal to `head.prior_generator`'s."""
    stride = head.featmap_strides[level]
    origins = generate_anchor_points(output_map, stride) - stride / 2
    if hasattr(head.prior_generator, "offset"):
        return origins + head.prior_generator.offset * stride
    return (origins.repeat(1, 2)[:, None] + head.anchors[level].float()).flatten(0, 1)


def _register_base_anchors(head: Any) -> None:
    head.register_buffer("anchors", torch.stack(head.prior_generator.base_anchors), persistent=False)


class MMYOLOHeadMixin(DenseHead):
    """For MMYOLO's heads, whose outputs are class maps, box maps and optionally objectness maps."""

    objectness_output_index: int
    """The index of the output that distinguishes foreground from background."""

    def loss_by_feat(self, *args: Any) -> dict[str, Tensor]:
        *outputs, batch_gt_instances, batch_img_metas, batch_gt_instances_ignore = args
        index = self.objectness_output_index
        outputs[index] = mask_ignored_logits(
            outputs[index], self.featmap_strides, batch_gt_instances, batch_gt_instances_ignore
        )
        return super().loss_by_feat(*outputs, batch_gt_instances, batch_img_metas)

    def decode_predictions(self, *outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        class_maps, box_maps, *objectness_outputs = outputs
        boxes = []
        for level, (box_map, stride) in enumerate(zip(box_maps, self.featmap_strides, strict=True)):
            priors = _generate_priors(self, level, box_map)
            boxes.append(
                self.bbox_coder.decode(
                    priors[None], _flatten_priors(box_map, 4), priors.new_full((1,), stride)
                )
            )
        class_logits = [_flatten_priors(class_map, self.num_classes) for class_map in class_maps]
        scores = torch.cat(class_logits, 1).sigmoid()
        for objectness_maps in objectness_outputs:
            objectness_logits = [_flatten_priors(objectness_map, 1) for objectness_map in objectness_maps]
            scores = scores * torch.cat(objectness_logits, 1).sigmoid()
        return torch.cat(boxes, 1), scores


@MODELS.register_module()
class YOLOv3Head(DenseHead, mmdet_heads.YOLOV3Head):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        _register_base_anchors(self)

    def loss_by_feat(self, pred_maps: Sequence[Tensor], *args: Any) -> dict[str, Tensor]:
        batch_gt_instances, batch_img_metas, batch_gt_instances_ignore = args
        objectness_channels = slice(4, None, self.num_attrib)
        pred_maps = mask_ignored_logits(
            pred_maps,
            self.featmap_strides,
            batch_gt_instances,
            batch_gt_instances_ignore,
            objectness_channels,
        )
        losses = super().loss_by_feat(pred_maps, batch_gt_instances, batch_img_metas)
        batch_size = len(pred_maps[0])
        return {name: torch.stack(level_losses).sum() / batch_size for name, level_losses in losses.items()}

    def decode_predictions(self, *outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        boxes = []
        scores = []
        for level, (pred_map, stride) in enumerate(zip(outputs[0], self.featmap_strides, strict=True)):
            predictions = _flatten_priors(pred_map, self.num_attrib)  # xywh, objectness, classes
            deltas = torch.cat([predictions[..., :2].sigmoid(), predictions[..., 2:4]], 2)
            boxes.append(self.bbox_coder.decode(_generate_priors(self, level, pred_map), deltas, stride))
            scores.append(predictions[..., 4:5].sigmoid() * predictions[..., 5:].sigmoid())
        return torch.cat(boxes, 1), torch.cat(scores, 1)


@MODELS.register_module()
class YOLOv5Head(MMYOLOHeadMixin, dense_heads.YOLOv5Head):
    objectness_output_index = 2

    def __init__(self, **kwargs: Any) -> None:
        with redirect_stdout(io.StringIO()):  # MMYOLO prints a single-class warning; stdout is for results.
            super().__init__(**kwargs)
        _register_base_anchors(self)

    def loss_by_feat(self, *args: Any) -> dict[str, Tensor]:
        losses = super().loss_by_feat(*args)
        class_maps = args[0]
        batch_size, _, height, width = class_maps[0].shape
        loss_weights = {
            "loss_cls": self.num_classes / COCO_CLASS_COUNT,
            "loss_obj": height * width * self.featmap_strides[0] ** 2 / COCO_INPUT_AREA,
        }
        global_batch_size = batch_size * get_world_size()
        return {name: loss * loss_weights.get(name, 1) / global_batch_size for name, loss in losses.items()}


@MODELS.register_module()
class YOLOv6Head(MMYOLOHeadMixin, dense_heads.YOLOv6Head):
    objectness_output_index = 0

    def loss_by_feat(self, *args: Any) -> dict[str, Tensor]:
        # MMYOLO selects the assigner by epoch, and the training loop is iteration-based.
        MessageHub.get_current_instance().update_info("epoch", 0)
        losses = super().loss_by_feat(*args)
        return {name: loss / get_world_size() for name, loss in losses.items()}


@TASK_UTILS.register_module()
class PerImageTaskAlignedAssigner(BatchTaskAlignedAssigner):
    """Assigns each image separately. MMYOLO pads all to the maximum box count, which can take gigabytes."""

    def forward(
        self, pred_bboxes: Tensor, pred_scores: Tensor, priors: Tensor, *gt_tensors: Tensor
    ) -> dict[str, Tensor]:
        """`gt_tensors` are the padded (B, max boxes, ...) labels, boxes and validity flags."""
        box_counts = gt_tensors[-1].sum((1, 2)).long().tolist()
        results = []
        for index, box_count in enumerate(box_counts):
            unpadded = [tensor[None, index, :box_count] for tensor in gt_tensors]
            results.append(
                super().forward(pred_bboxes[None, index], pred_scores[None, index], priors, *unpadded)
            )
        batch_result = {name: torch.cat([result[name] for result in results]) for name in results[0]}
        return batch_result | {"fg_mask_pre_prior": batch_result["fg_mask_pre_prior"].bool()}


@MODELS.register_module()
class YOLOXHead(MMYOLOHeadMixin, dense_heads.YOLOXHead):
    objectness_output_index = 2

    @staticmethod
    def gt_instances_preprocess(batch_gt_instances: Any, batch_size: int) -> Any:
        """A no-op: the ground truth is already grouped by image."""
        return batch_gt_instances


@MODELS.register_module()
class YOLOXBackbone(backbones.YOLOXCSPDarknet):
    def build_stem_layer(self) -> nn.Module:
        """A 6×6 convolution at stride 2, which is equivalent to Focus but accepts any channel count."""
        stem: Any = build_conv_bn_act(
            self.input_channels, int(self.arch_setting[0][0] * self.widen_factor), 6, stride=2
        )
        stem.conv.padding = (2, 2)
        return stem
