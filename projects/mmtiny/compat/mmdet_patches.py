"""Patches of MMDetection and MMRotate: CUDA fallbacks, float32 box regression and module registration."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from mmcv.ops import multi_scale_deform_attn
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.losses import focal_loss
from mmdet.models.roi_heads import BaseRoIExtractor, BBoxHead, FCNMaskHead
from torch import Tensor, nn
from torch.nn import functional

from mmtiny.compat.mmcv_ops import EXTENSION_MODULE_NAME, TorchvisionOperators
from mmtiny.errors import build_missing_extra_error


def _focal_loss(logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    targets = functional.one_hot(labels, logits.shape[1] + 1)[:, :-1]
    return focal_loss.py_sigmoid_focal_loss(logits, targets, *args, **kwargs)


def install_cuda_fallbacks() -> None:
    """Without a compiled mmcv, use the pure PyTorch focal loss and deformable attention on GPUs too."""
    if isinstance(sys.modules.get(EXTENSION_MODULE_NAME), TorchvisionOperators):
        focal_loss.sigmoid_focal_loss = _focal_loss
        multi_scale_deform_attn.IS_CUDA_AVAILABLE = False


def keep_geometry_in_float32(model: nn.Module, excluded_type: type) -> None:
    """Cast head outputs and RoI extractor inputs to float32, as half precision cannot resolve small boxes."""
    for module in model.modules():
        if isinstance(module, BaseDenseHead | BBoxHead | FCNMaskHead) and not isinstance(
            module, excluded_type
        ):
            module.register_forward_hook(_upcast_outputs)
        elif isinstance(module, BaseRoIExtractor):
            module.register_forward_pre_hook(_upcast_inputs)


def _to_float32(values: Any) -> Any:
    if isinstance(values, list | tuple):
        return type(values)(map(_to_float32, values))
    return values.float() if isinstance(values, Tensor) and values.is_floating_point() else values


def _upcast_outputs(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    return _to_float32(outputs)


def _upcast_inputs(module: nn.Module, inputs: Any) -> Any:
    return _to_float32(inputs)


def register_mmrotate_modules() -> None:
    """Import only `mmrotate.models`. MMRotate's datasets and metrics need another fork of MMDetection."""
    if find_spec("mmrotate") is None:
        raise build_missing_extra_error("This model", "oriented", "onedl-mmrotate")
    import_module("mmrotate.models")
    registries = import_module("mmrotate.registry")
    registries.MODELS._imported = registries.TASK_UTILS._imported = True
