"""RT-DETR (Zhao et al., 2024): its hybrid encoder and query selection, with MMDetection's DINO decoder and losses."""

from collections.abc import Sequence
from typing import Any

import torch
from mmcv.ops import MultiScaleDeformableAttention
from mmdet.models.dense_heads import DINOHead
from mmdet.models.layers import CdnQueryGenerator, DinoTransformerDecoder, inverse_sigmoid
from mmdet.models.losses import QualityFocalLoss, VarifocalLoss
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn import functional

from mmtiny.models.dense_heads.base import flatten_feature_maps, generate_anchor_points, postprocess_batch
from mmtiny.models.layers.conv import build_conv_bn_act
from mmtiny.models.layers.elan import build_rep_conv
from mmtiny.models.necks.pafpn import PAFPN
from mmtiny.registry import MODELS

STRIDES = (8, 16, 32)
# The side of the initial boxes in strides, which equals the paper's at 640 px.
ANCHOR_SIZE = 4
TEMPERATURE = 10_000


class RepFusion(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, depth: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            build_conv_bn_act(in_channels, out_channels, 1),
            *(build_rep_conv(out_channels) for _ in range(depth)),
        )
        self.bypass = build_conv_bn_act(in_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x) + self.bypass(x)


class IntraScaleAttention(nn.TransformerEncoderLayer):
    """One encoder layer over a feature map's locations, with sine positional encoding on queries and keys."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, 8, 4 * channels, dropout=0, activation="gelu", batch_first=True)

    def forward(self, feature_map: Tensor) -> Tensor:  # type: ignore[override]
        tokens = flatten_feature_maps([feature_map])
        frequencies = TEMPERATURE ** -torch.arange(0, 1, 4 / tokens.shape[2], device=feature_map.device)
        angles = (generate_anchor_points(feature_map, 1)[..., None] * frequencies).flatten(1)
        positioned_tokens = tokens + torch.cat([angles.sin(), angles.cos()], 1)
        tokens = self.norm1(
            tokens + self.self_attn(positioned_tokens, positioned_tokens, tokens, need_weights=False)[0]
        )
        tokens = self.norm2(tokens + self.linear2(self.activation(self.linear1(tokens))))
        return tokens.mT.reshape(feature_map.shape)


@MODELS.register_module()
class HybridEncoder(PAFPN):
    """Self-attention on the coarsest feature map, followed by convolutional cross-scale fusion."""

    def __init__(self, in_channels: Sequence[int], out_channels: int, depth: int = 3) -> None:
        self.backbone_channels = list(in_channels)
        super().__init__([out_channels] * len(in_channels), [out_channels] * len(in_channels), depth)

    def build_reduce_layer(self, idx: int) -> nn.Module:
        width = self.out_channels[idx]
        projection = build_conv_bn_act(self.backbone_channels[idx], width, 1, linear=True)
        if idx < len(self.in_channels) - 1:
            return projection
        return nn.Sequential(projection, IntraScaleAttention(width), build_conv_bn_act(width, width, 1))

    def build_top_down_layer(self, idx: int) -> nn.Module:
        block = super().build_top_down_layer(idx)
        width = self.out_channels[idx - 1]
        return nn.Sequential(block, build_conv_bn_act(width, width, 1)) if idx > 1 else block

    def build_block(self, in_channels: int, out_channels: int) -> nn.Module:
        return RepFusion(in_channels, out_channels, self.depth)

    def build_out_layer(self, idx: int) -> nn.Module:
        return build_conv_bn_act(self.out_channels[idx], self.out_channels[idx], 1, linear=True)


@MODELS.register_module()
class IoUAwareVarifocalLoss(QualityFocalLoss):
    """The varifocal loss. It subclasses `QualityFocalLoss` because `DINOHead` passes IoU targets only to that."""

    def __init__(self, loss_weight: float = 1.0) -> None:
        super().__init__(loss_weight=loss_weight)
        self.varifocal = VarifocalLoss(loss_weight=loss_weight)

    def forward(
        self, logits: Tensor, target: tuple[Tensor, Tensor], weight: Tensor, avg_factor: float
    ) -> Tensor:
        labels, ious = target
        targets = functional.one_hot(labels, logits.shape[1] + 1)[:, :-1] * ious[:, None]
        return self.varifocal(logits, targets, weight[:, None], avg_factor)


@MODELS.register_module()
class RTDETRHead(DINOHead):
    """Selects the encoder's top-scoring tokens as queries, and refines their boxes in each decoder layer.

    Boxes are normalized by the input size, so inference must use the training input size.

    Args:
        decoder: Arguments of `DinoTransformerDecoder`.
        denoising: Arguments of `CdnQueryGenerator`.
        queries: The number of object queries.
    """

    def __init__(
        self, decoder: dict[str, Any], denoising: dict[str, Any], queries: int = 300, **kwargs: Any
    ) -> None:
        super().__init__(num_pred_layer=decoder["num_layers"] + 1, as_two_stage=True, **kwargs)
        self.query_count = queries
        width = self.embed_dims
        self.decoder = DinoTransformerDecoder(**decoder)
        self.to_query = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        self.denoising = CdnQueryGenerator(self.num_classes, width, queries, **denoising)

    def init_weights(self) -> None:
        super().init_weights()
        for parameter in self.decoder.parameters():
            if parameter.ndim > 1:
                nn.init.xavier_uniform_(parameter)
        for module in self.decoder.modules():
            if isinstance(module, MultiScaleDeformableAttention):
                module.init_weights()

    def forward(self, feature_maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Class logits (B, queries, classes), and normalized cxcywh boxes (B, queries, 4)."""
        memory = flatten_feature_maps(feature_maps)
        queries, _, boxes = self._select_queries(feature_maps, memory)
        logits, boxes = self._run_decoder(feature_maps, memory, queries, boxes, None)
        return logits[-1], boxes[-1]

    def loss(self, feature_maps: Sequence[Tensor], samples: list[DetDataSample]) -> dict[str, Tensor]:
        memory = flatten_feature_maps(feature_maps)
        queries, encoder_logits, encoder_boxes = self._select_queries(feature_maps, memory)
        noisy_queries, noisy_boxes, attention_mask, denoising_meta = self.denoising(samples)
        queries = torch.cat([noisy_queries, queries.detach()], 1)
        boxes = torch.cat([noisy_boxes, encoder_boxes.detach()], 1)
        query_count = queries.shape[1]
        attention_mask = attention_mask[:query_count, :query_count]
        logits, boxes = self._run_decoder(feature_maps, memory, queries, boxes, attention_mask)
        batch_gt_instances = [sample.gt_instances for sample in samples]
        batch_img_metas = [sample.metainfo for sample in samples]
        with torch.autocast(memory.device.type, enabled=False):
            losses = self.loss_by_feat(
                logits,
                boxes,
                encoder_logits,
                encoder_boxes.sigmoid(),
                batch_gt_instances,
                batch_img_metas,
                denoising_meta,
            )
        # Sum each loss type over the encoder, decoder layer and denoising predictions.
        totals: dict[str, Any] = {
            loss_type: sum(loss.sum() for name, loss in losses.items() if name.endswith(loss_type))
            for loss_type in ("loss_cls", "loss_bbox", "loss_iou")
        }
        # DDP needs a gradient for the label embedding on every rank, even for a batch without boxes.
        return totals | {"loss_cls": totals["loss_cls"] + 0 * self.denoising.label_embedding.weight.sum()}

    def predict(
        self, feature_maps: Sequence[Tensor], samples: list[DetDataSample], rescale: bool
    ) -> list[InstanceData]:
        logits, boxes = self(feature_maps)
        xyxy_boxes = bbox_cxcywh_to_xyxy(boxes) * _get_input_size_wh(feature_maps).repeat(2)
        batch_img_metas = [sample.metainfo for sample in samples]
        return postprocess_batch(xyxy_boxes, logits.sigmoid(), batch_img_metas, self.test_cfg, rescale)

    def _select_queries(
        self, feature_maps: Sequence[Tensor], memory: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The top-scoring tokens' features, class logits, and cxcywh boxes before the sigmoid."""
        anchors_per_level = [
            functional.pad(generate_anchor_points(feature_map, stride), (0, 2), value=ANCHOR_SIZE * stride)
            for feature_map, stride in zip(feature_maps, STRIDES, strict=True)
        ]
        anchors = torch.cat(anchors_per_level) / _get_input_size_wh(feature_maps).repeat(2)
        anchors = inverse_sigmoid(anchors, eps=0.01)
        features = self.to_query(memory)
        logits = self.cls_branches[-1](features).float()
        top_indices = logits.amax(2).topk(min(self.query_count, len(anchors))).indices
        features = features.take_along_dim(top_indices[..., None], 1)
        logits = logits.take_along_dim(top_indices[..., None], 1)
        return features.float(), logits, self.reg_branches[-1](features) + anchors[top_indices]

    def _run_decoder(
        self,
        feature_maps: Sequence[Tensor],
        memory: Tensor,
        queries: Tensor,
        boxes: Tensor,
        attention_mask: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Each decoder layer's class logits and normalized cxcywh boxes."""
        spatial_shapes = torch.tensor(
            [feature_map.shape[2:] for feature_map in feature_maps], device=memory.device
        )
        token_counts = spatial_shapes.prod(1)
        level_starts = token_counts.cumsum(0) - token_counts
        valid_ratios = queries.new_ones(len(memory), len(feature_maps), 2)
        hidden_states, references = self.decoder(
            queries,
            memory,
            None,
            attention_mask,
            boxes.sigmoid(),
            spatial_shapes,
            level_starts,
            valid_ratios,
            self.reg_branches,
        )
        with torch.autocast(memory.device.type, enabled=False):
            return super().forward(hidden_states.float(), references.float())


def _get_input_size_wh(feature_maps: Sequence[Tensor]) -> Tensor:
    return torch.tensor(feature_maps[0].shape[:1:-1], device=feature_maps[0].device) * STRIDES[0]
