"""U-Net (Ronneberger et al., 2015) and TransUNet (Chen et al., 2021) as detectors.

They predict a mask per class, and each connected component is one detection. Touching objects therefore merge.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import cv2
import numpy as np
import torch
from mmcv.cnn import ConvModule
from mmdet.structures import DetDataSample
from mmdet.structures.mask import polygon_to_bitmap
from mmengine.structures import InstanceData
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from mmtiny.models.backbones.classifiers import TimmBackbone
from mmtiny.models.dense_heads.base import to_instance_data
from mmtiny.models.layers.conv import build_output_conv
from mmtiny.ops.boxes import xywh_to_xyxy
from mmtiny.registry import MODELS
from mmtiny.structures.detection_array import build_detection_array
from mmtiny.utils.cuda import copy_to_device

PRIOR_LOGIT = -3.0


def _build_conv(in_channels: int, out_channels: int) -> nn.Module:
    return ConvModule(in_channels, out_channels, 3, padding=1, norm_cfg={"type": "BN"})


def _build_double_conv(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(_build_conv(in_channels, out_channels), _build_conv(out_channels, out_channels))


@MODELS.register_module()
class UNetEncoder(nn.Module):
    """Outputs feature maps with `widths` channels, at strides 1, 2, 4 and so on."""

    def __init__(self, input_channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(_build_double_conv(*pair) for pair in pairwise([input_channels, *widths]))

    def forward(self, images: Tensor) -> list[Tensor]:
        feature_maps: list[Tensor] = []
        for stage in self.stages:
            feature_maps.append(stage(functional.max_pool2d(feature_maps[-1], 2) if feature_maps else images))
        return feature_maps


@MODELS.register_module()
class HybridViTEncoder(TimmBackbone):
    """TransUNet's encoder: ResNet feature maps at strides 2, 4 and 8, and a ViT feature map at stride 16."""

    def create_timm_model(self, **options: Any) -> Any:
        model = super().create_timm_model(
            features_only=False, out_indices=None, num_classes=0, dynamic_img_size=True, **options
        )
        model.resnet = model.patch_embed.backbone
        model.patch_embed.backbone = nn.Identity()
        return model

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        stem = self.body.resnet.stem
        feature_maps = [stem.norm(stem.conv(self.normalize_images(images)))]
        for index, stage in enumerate(self.body.resnet.stages):
            feature_maps.append(stage(feature_maps[-1] if index else stem.pool(feature_maps[-1])))
        tokens = self.body.forward_features(feature_maps[-1])[:, self.body.num_prefix_tokens :]
        return *feature_maps[:-1], tokens.mT.unflatten(2, feature_maps[-1].shape[2:])


@MODELS.register_module()
class UNetDecoder(nn.Module):
    """Upsamples the coarsest feature map 2× per entry of `widths`, concatenating any encoder map of that size.

    Args:
        in_channels: Channels of the encoder's feature maps, finest first.
        widths: Output channels of each decoder stage.
        entry: Output channels of an optional 3×3 convolution on the coarsest map.
        transposed: Upsample by transposed convolution instead of bilinear interpolation.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        widths: Sequence[int],
        entry: int | None = None,
        transposed: bool = True,
    ) -> None:
        super().__init__()
        *skip_channels, coarsest_channels = in_channels
        self.entry = _build_conv(coarsest_channels, entry) if entry else nn.Identity()
        self.upsample = nn.ModuleList()
        self.fusion_convs = nn.ModuleList()
        for stage_in_channels, out_channels in pairwise([entry or coarsest_channels, *widths]):
            if transposed:
                self.upsample.append(nn.ConvTranspose2d(stage_in_channels, out_channels, 2, 2))
                fused_channels = out_channels
            else:
                self.upsample.append(nn.Upsample(scale_factor=2, mode="bilinear"))
                fused_channels = stage_in_channels
            if skip_channels:
                fused_channels += skip_channels.pop()
            self.fusion_convs.append(_build_double_conv(fused_channels, out_channels))

    def forward(self, feature_maps: Sequence[Tensor]) -> list[Tensor]:
        x = self.entry(feature_maps[-1])
        skip_maps = list(feature_maps[-2::-1])
        for index, (upsample, fusion_conv) in enumerate(zip(self.upsample, self.fusion_convs, strict=True)):
            x = fusion_conv(torch.cat([upsample(x), *skip_maps[index : index + 1]], 1))
        return [x]


@MODELS.register_module()
class ComponentHead(nn.Module):
    """Predicts per-pixel class logits. Each connected component above `test_cfg.mask_thr` is a detection."""

    def __init__(
        self, in_channels: int, num_classes: int, test_cfg: dict[str, Any], train_cfg: None = None
    ) -> None:
        super().__init__()
        self.test_cfg = test_cfg
        # With the default `std`, no pixel would exceed the threshold for hundreds of iterations.
        self.output = build_output_conv(
            in_channels, torch.full((num_classes,), PRIOR_LOGIT), std=in_channels**-0.5
        )

    def forward(self, feature_maps: Sequence[Tensor]) -> Tensor:
        return self.output(feature_maps[0]).float()

    def loss(self, feature_maps: Sequence[Tensor], samples: Sequence[DetDataSample]) -> dict[str, Tensor]:
        """Binary cross entropy and Dice loss, over the pixels outside ignore regions."""
        logits = self(feature_maps)
        masks = np.stack([_rasterize_targets(sample, logits.shape[1:]) for sample in samples])
        device_masks = copy_to_device(masks, logits.device).float()
        targets = device_masks[:, :-1]
        valid_mask = device_masks[:, -1:]
        probabilities = logits.sigmoid() * valid_mask
        dims = (0, 2, 3)
        dice = (2 * (probabilities * targets).sum(dims) + 1) / (
            probabilities.sum(dims) + targets.sum(dims) + 1
        )
        cross_entropy = functional.binary_cross_entropy_with_logits(logits, targets, valid_mask)
        return {"loss_mask": cross_entropy, "loss_dice": 1 - dice.mean()}

    def predict(
        self, feature_maps: Sequence[Tensor], samples: Sequence[DetDataSample], rescale: bool
    ) -> list[InstanceData]:
        batch_probabilities = self(feature_maps).detach().sigmoid().cpu().numpy()
        results = []
        for probabilities, sample in zip(batch_probabilities, samples, strict=True):
            height, width = sample.img_shape
            detections = extract_component_detections(
                probabilities[:, :height, :width], self.test_cfg["mask_thr"]
            )
            instances = to_instance_data(detections)
            if rescale:
                instances.bboxes = instances.bboxes / torch.tensor(sample.scale_factor).repeat(2)
            results.append(instances)
        return results


def _rasterize_targets(sample: DetDataSample, logits_shape: Sequence[int]) -> NDArray:
    """(classes + 1, H, W) bool: each class's mask, followed by the mask of pixels that contribute to the loss."""
    class_count, height, width = logits_shape
    masks = np.zeros((class_count + 1, height, width), bool)
    masks[-1] = True
    for left, top, right, bottom in sample.ignored_instances.bboxes.round().long().tolist():
        masks[-1, top:bottom, left:right] = False
    instances = sample.gt_instances
    for label in instances.labels.unique().tolist():
        polygons = [instances.masks.masks[index][0] for index in np.flatnonzero(instances.labels == label)]
        masks[label] = polygon_to_bitmap(polygons, height, width)
    masks[-1] |= masks[:-1].any(0)
    return masks


def extract_component_detections(probabilities: NDArray, threshold: float) -> NDArray:
    """A detection array of the connected components in (classes, H, W), each scored by its mean probability."""
    detections = []
    for label, class_probabilities in enumerate(probabilities):
        # The negated comparison keeps NaN, which postprocessing reports.
        foreground = ~(class_probabilities <= threshold) * np.uint8(1)
        component_count, component_map, stats, _ = cv2.connectedComponentsWithStats(foreground)
        probability_sums = np.bincount(component_map.ravel(), class_probabilities.ravel(), component_count)
        scores = probability_sums[1:] / stats[1:, cv2.CC_STAT_AREA]  # Component 0 is the background.
        detections.append(
            build_detection_array(xywh_to_xyxy(stats[1:, :4]), scores, np.full(len(scores), label))
        )
    return np.concatenate(detections)
