"""mmcv-lite lacks the binary `mmcv._ext`, which mmdet and mmyolo import. This substitute uses torchvision."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

EXTENSION_MODULE_NAME = "mmcv._ext"
# mmcv's values of `pool_mode` and `mode_flag`.
AVERAGE_POOLING = 1
IOF_MODE = 1


def _import_torchvision_ops() -> Any:
    """The import takes seconds, and most models never call an operator."""
    return import_module("torchvision.ops")


class MissingOperatorError(NotImplementedError):
    """A model called an operator that only a compiled mmcv has."""


def _raise_missing_operator(operator: str) -> NoReturn:
    raise MissingOperatorError(
        f"The mmcv operator '{operator}' needs a compiled mmcv, and mmtiny has no substitute for it. "
        "Choose a module that does not use it, or replace mmcv-lite with a compiled mmcv 2.0.1."
    )


class TorchvisionOperators(ModuleType):
    """The functions of `mmcv._ext`. mmcv looks them all up on import, so a missing one raises only when called."""

    def __getattr__(self, operator: str) -> Callable[..., NoReturn]:
        if operator.startswith("__"):
            raise AttributeError(operator)
        return lambda *args, **kwargs: _raise_missing_operator(operator)

    @staticmethod
    def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        """Indices to keep of (N, 4) xyxy boxes. `offset` 1 counts the last row and column as inside."""
        boxes = boxes.float()
        return _import_torchvision_ops().nms(
            boxes + boxes.new_tensor([0, 0, offset, offset]), scores.float(), iou_threshold
        )

    @staticmethod
    def box_iou_rotated(
        boxes1: Tensor, boxes2: Tensor, output: Tensor, mode_flag: int, aligned: bool
    ) -> None:
        if aligned:
            _raise_missing_operator("box_iou_rotated with aligned=True")
        overlap = _rotated_iou(boxes1, boxes2)
        if mode_flag == IOF_MODE:
            areas1 = boxes1[:, 2:4].prod(1)[:, None]
            areas2 = boxes2[:, 2:4].prod(1)
            overlap = overlap / (1 + overlap) * (areas1 + areas2) / areas1
        output.copy_(overlap.flatten())

    @staticmethod
    def nms_rotated(
        boxes: Tensor,
        scores: Tensor,
        order: Tensor,
        sorted_boxes: Tensor,
        labels: Tensor,
        threshold: float,
        multi_label: bool,
    ) -> Tensor:
        """Indices to keep. `sorted_boxes` is `boxes[order]`, with labels in column 5 if `multi_label`."""
        remaining = torch.arange(len(sorted_boxes), device=sorted_boxes.device)
        keep_indices = []
        while len(remaining):
            best, remaining = remaining[:1], remaining[1:]
            keep_indices.append(best)
            overlaps = _rotated_iou(sorted_boxes[best], sorted_boxes[remaining])[0] > threshold
            has_same_label = (sorted_boxes[remaining, 5:] == sorted_boxes[best, 5:]).all(1)
            remaining = remaining[~(overlaps & has_same_label)]
        return order[torch.cat(keep_indices)]

    @staticmethod
    def roi_align_forward(
        features: Tensor, rois: Tensor, output: Tensor, *argmax: Tensor, **options: Any
    ) -> None:
        output.copy_(_roi_align(features, rois, **options))

    @staticmethod
    def roi_align_backward(
        grad_output: Tensor,
        rois: Tensor,
        argmax_y: Tensor,
        argmax_x: Tensor,
        grad_input: Tensor,
        **options: Any,
    ) -> None:
        # Average pooling is linear, so its gradient is the same for any features.
        with torch.enable_grad():
            features = torch.zeros_like(grad_input, requires_grad=True)
            pooled = _roi_align(features, rois, **options)
        grad_input.copy_(torch.autograd.grad(pooled, features, grad_output)[0])


def _rotated_iou(*box_sets: Tensor) -> Tensor:
    """mmcv's angles are clockwise radians, and torchvision's counterclockwise degrees."""
    converted = (torch.column_stack([boxes[:, :4], -boxes[:, 4].rad2deg()]).float() for boxes in box_sets)
    return _import_torchvision_ops().box_iou(*converted, fmt="cxcywhr")


def _roi_align(
    features: Tensor,
    rois: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> Tensor:
    if pool_mode != AVERAGE_POOLING:
        _raise_missing_operator("roi_align with pool_mode='max'")
    size_hw = (aligned_height, aligned_width)
    return _import_torchvision_ops().roi_align(
        features.float(), rois.float(), size_hw, spatial_scale, sampling_ratio, aligned
    )


def install() -> None:
    if EXTENSION_MODULE_NAME in sys.modules or find_spec(EXTENSION_MODULE_NAME) is not None:
        return
    module = TorchvisionOperators(EXTENSION_MODULE_NAME)
    module.__spec__ = ModuleSpec(EXTENSION_MODULE_NAME, loader=None)
    sys.modules[EXTENSION_MODULE_NAME] = module
