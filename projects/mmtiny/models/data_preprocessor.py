"""Data preprocessors, which convert a loaded batch to a detector's input."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_type
from mmdet.structures.mask import PolygonMasks
from mmengine.model import BaseDataPreprocessor
from mmengine.structures import InstanceData
from torch import Tensor

from mmtiny.ops.boxes import get_polygons_or_corners
from mmtiny.ops.rotated_boxes import polygons_to_rboxes
from mmtiny.registry import MODELS
from mmtiny.structures.instances import ANNOTATION_TYPES, AnnotationType
from mmtiny.utils.cuda import copy_to_device


@MODELS.register_module()
class PixelPreprocessor(BaseDataPreprocessor):
    """Moves a batch to the device, and converts (B, H, W, C) uint8 to channels-last (B, C, H, W) in [0, 1].

    Args:
        keep_labels_on_cpu: Leave the ground truth on the CPU, where `DFLHead` reads it.
        shapes: The annotation type to train on. "oriented" makes `bboxes` (N, 5) rotated boxes, and "masks" adds
            `masks`. Both derive from an instance's polygon (`outlines`), or from its box if it has none.
        box_type: The name of an MMDetection box class that wraps the rotated boxes, such as MMRotate's "rbox".
    """

    def __init__(
        self, keep_labels_on_cpu: bool = False, shapes: AnnotationType = "boxes", box_type: str | None = None
    ) -> None:
        super().__init__(non_blocking=True)
        if shapes not in ANNOTATION_TYPES:
            raise ValueError(f"shapes is {shapes!r}; use one of {ANNOTATION_TYPES}")
        self.keep_labels_on_cpu = keep_labels_on_cpu
        self.shapes = shapes
        self.box_type = box_type

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        samples = data["data_samples"]
        if self.shapes != "boxes":
            samples = [self._convert_annotations(sample, data["inputs"].shape[1:3]) for sample in samples]
        # `cast_data` copies every sample, even one that is already on the device.
        if self.device.type != "cpu" and not self.keep_labels_on_cpu:
            samples = self.cast_data(samples)
        inputs = to_network_input(copy_to_device(data["inputs"], self.device))
        return {"inputs": inputs, "data_samples": samples}

    def _convert_annotations(self, sample: DetDataSample, size_hw: tuple[int, int]) -> DetDataSample:
        """Return a copy of `sample` with masks or rotated boxes."""
        if "gt_instances" not in sample:
            return sample
        instances = sample.gt_instances
        converted = sample.new()
        polygons = get_polygons_or_corners(instances.bboxes.cpu().numpy(), instances.get("outlines"))
        if self.shapes == "masks":
            masks = PolygonMasks([[polygon.ravel()] for polygon in polygons], *size_hw)
            converted.gt_instances = InstanceData(
                bboxes=instances.bboxes, labels=instances.labels, masks=masks
            )
            return converted
        rboxes = polygons_to_rboxes(polygons).astype(np.float32)
        # A box whose center is outside the image has no anchor point, so it becomes an ignore region.
        centers = rboxes[:, :2]
        is_inside = ((centers >= 0) & (centers <= size_hw[::-1])).all(1)
        keep_mask = torch.tensor(is_inside.tolist(), dtype=torch.bool)
        boxes = torch.from_numpy(rboxes)[keep_mask]
        ignored_boxes = torch.cat([sample.ignored_instances.bboxes, instances.bboxes[~keep_mask]])
        if self.box_type:
            boxes = get_box_type(self.box_type)[1](boxes)
            ignored_boxes = get_box_type("hbox")[1](ignored_boxes).convert_to(self.box_type)
        converted.gt_instances = InstanceData(bboxes=boxes, labels=instances.labels[keep_mask])
        converted.ignored_instances = InstanceData(bboxes=ignored_boxes)
        return converted


@MODELS.register_module()
class NormalizingPreprocessor(PixelPreprocessor):
    """Reproduces the normalization of a stock MMDetection model's `DetDataPreprocessor`.

    Args:
        mean: Per channel, in the model's channel order and the range 0 to 255. None means 0.
        std: In the same order and range. None means 1.
        bgr: Whether the model takes BGR images.
    """

    def __init__(self, mean: list[float] | None, std: list[float] | None, bgr: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bgr = bgr
        self.register_buffer("mean", torch.tensor(mean or [0]).view(-1, 1, 1) / 255, persistent=False)
        self.register_buffer("std", torch.tensor(std or [1]).view(-1, 1, 1) / 255, persistent=False)

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        data = super().forward(data, training)
        inputs = data["inputs"].flip(1) if self.bgr else data["inputs"]
        return data | {"inputs": (inputs - self.mean) / self.std}


def to_network_input(images: Tensor) -> Tensor:
    """Convert (B, H, W, C) uint8 to channels-last (B, C, H, W) float32 in [0, 1]."""
    return images.float().permute(0, 3, 1, 2) / 255


def build_unlabeled_samples(
    padded_hw: Sequence[int], sizes_wh: Sequence[tuple[int, int]]
) -> list[DetDataSample]:
    """A data sample without ground truth for each image of a batch that is padded at the right and bottom."""
    batch_metainfo = {
        "pad_shape": tuple(padded_hw),
        "batch_input_shape": tuple(padded_hw),
        "scale_factor": (1.0, 1.0),
    }
    return [
        DetDataSample(metainfo={"img_shape": size_wh[::-1], "ori_shape": size_wh[::-1]} | batch_metainfo)
        for size_wh in sizes_wh
    ]
