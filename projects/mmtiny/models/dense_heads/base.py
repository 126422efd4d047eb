"""The interface of exportable dense heads, which map pixels to raw predictions without data-dependent shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.detectors import SingleStageDetector
from mmengine.structures import InstanceData
from numpy.typing import NDArray
from torch import Tensor, nn

from mmtiny.models.data_preprocessor import PixelPreprocessor, to_network_input
from mmtiny.ops.nms import PostprocessConfig
from mmtiny.ops.rotated_boxes import polygons_to_rboxes
from mmtiny.structures.detection_array import (
    BOX_COLUMNS,
    LABEL_COLUMN,
    SCORE_COLUMN,
    get_quads,
    is_oriented,
    transform_detections,
)


class DenseHead(BaseDenseHead):
    """A head that predicts a box at every anchor point, and leaves postprocessing to `PostprocessConfig`."""

    def decode_predictions(self, *outputs: Any) -> tuple[Tensor, Tensor]:
        """Decode the outputs of `forward`.

        Returns:
            float32 xyxy boxes (B, anchors, 4) in input pixels, and scores (B, anchors, classes). An oriented
            head's boxes are (B, anchors, 8), the input of `decode_rboxes`.
        """
        raise NotImplementedError

    def predict_dense(self, features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """`forward` and `decode_predictions`, without any training-only branch."""
        return self.decode_predictions(*self(features))

    def predict_by_feat(
        self, *outputs: Any, batch_img_metas: Sequence[dict[str, Any]] | None = None, rescale: bool = False
    ) -> list[InstanceData]:
        if batch_img_metas is None:
            batch_img_metas = outputs[-1]
            outputs = outputs[:-1]
        boxes, scores = self.decode_predictions(*outputs)
        return postprocess_batch(boxes, scores, batch_img_metas, self.test_cfg, rescale)


def postprocess_batch(
    boxes: Tensor,
    scores: Tensor,
    batch_img_metas: Sequence[dict[str, Any]],
    test_cfg: dict[str, Any],
    rescale: bool,
) -> list[InstanceData]:
    """Convert raw predictions to each image's `bboxes`, `scores` and `labels`, by descending score.

    `bboxes` are (N, 4) xyxy or (N, 5) rotated boxes, in input pixels, or with `rescale` in original image pixels.
    """
    config = PostprocessConfig.from_test_cfg(test_cfg)
    batch_boxes = boxes.detach().cpu().numpy()
    batch_scores = scores.detach().cpu().numpy()
    results = []
    for image_boxes, image_scores, img_meta in zip(batch_boxes, batch_scores, batch_img_metas, strict=True):
        size_wh = tuple(img_meta["img_shape"][::-1])
        detections = config.postprocess_predictions(image_boxes, image_scores, size_wh)
        if rescale:
            scale_xy = tuple(np.reciprocal(img_meta["scale_factor"], dtype=float))
            detections = transform_detections(detections, scale_xy, (0, 0))
        results.append(to_instance_data(detections, boxes.device))
    return results


def to_instance_data(detections: NDArray, device: torch.device | str = "cpu") -> InstanceData:
    """Convert a detection array. Oriented detections become (N, 5) rotated boxes."""

    def to_tensor(array: NDArray) -> Tensor:
        return torch.from_numpy(array).float().to(device)

    boxes = detections[:, BOX_COLUMNS]
    if is_oriented(detections):
        boxes = polygons_to_rboxes(list(get_quads(detections)))
    return InstanceData(
        bboxes=to_tensor(boxes),
        scores=to_tensor(detections[:, SCORE_COLUMN]),
        labels=to_tensor(detections[:, LABEL_COLUMN]).long(),
    )


def flatten_feature_maps(feature_maps: Sequence[Tensor]) -> Tensor:
    """Concatenate (B, C, H, W) levels into (B, anchors, C)."""
    return torch.cat([feature_map.permute(0, 2, 3, 1).flatten(1, 2) for feature_map in feature_maps], 1)


def generate_anchor_points(feature_map: Tensor, stride: int) -> Tensor:
    """(H × W, 2) xy in input pixels for a (B, C, H, W) map. Tensor operations keep an export's size dynamic."""
    y, x = (torch.arange(size, device=feature_map.device).float() + 0.5 for size in feature_map.shape[2:])
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), 2).flatten(0, 1) * stride


def is_dense(detector: Any) -> bool:
    """Whether `DenseNetwork` is equivalent to the detector's own `predict`, up to postprocessing."""
    head_type = type(getattr(detector, "bbox_head", None))
    return (
        getattr(type(detector), "predict", None) is SingleStageDetector.predict
        and type(detector.data_preprocessor) is PixelPreprocessor
        and getattr(head_type, "predict", None) is DenseHead.predict
        and getattr(head_type, "predict_by_feat", None) is DenseHead.predict_by_feat
    )


class DenseNetwork(nn.Module):
    """The exportable part of a detector for which `is_dense` holds."""

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Raw predictions for (B, H, W, C) uint8 images, with H and W multiples of 32."""
        inputs = to_network_input(images).to(next(self.parameters()).dtype)
        return self.detector.bbox_head.predict_dense(self.detector.extract_feat(inputs))
