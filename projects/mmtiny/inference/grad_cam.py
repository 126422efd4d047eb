"""Grad-CAM (Selvaraju et al., 2017): heatmaps of the feature map regions that produce a detector's scores."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from mmtiny.errors import UserError, format_truncated_list
from mmtiny.models.data_preprocessor import build_unlabeled_samples, to_network_input
from mmtiny.models.dense_heads.base import DenseHead, flatten_feature_maps


def list_layer_names(model: nn.Module, depth: int) -> list[str]:
    """The backbone and neck modules down to `depth`, without containers, which have no output."""
    return [
        name
        for name, module in model.named_modules()
        if name.startswith(("backbone", "neck"))
        and name.count(".") < depth
        and not isinstance(module, nn.ModuleList | nn.ModuleDict)
    ]


def get_default_layers(model: nn.Module) -> list[str]:
    return ["neck" if hasattr(model, "neck") else "backbone"]


def validate_layers(model: nn.Module, layers: Sequence[str], source: object) -> None:
    modules = dict(model.named_modules())
    if unknown := [name for name in layers if not name or name not in modules]:
        available = format_truncated_list(list_layer_names(model, depth=2), 30)
        raise UserError(f"{source} has no layer '{unknown[0]}'. It has {available}.")


def compute_class_scores(model: Any, inputs: Tensor) -> Tensor:
    """The differentiable (candidates, classes) scores in [0, 1] before NMS, for one (1, C, H, W) input."""
    if hasattr(model, "roi_head"):
        samples = build_unlabeled_samples(inputs.shape[2:], [(inputs.shape[3], inputs.shape[2])])
        return model(inputs, samples, mode="tensor")[0][0].softmax(1)[:, :-1]
    head = model.bbox_head
    features = model.extract_feat(inputs)
    if isinstance(head, DenseHead):
        return head.predict_dense(features)[1][0]
    outputs = head(features)
    logits = flatten_feature_maps([outputs]) if isinstance(outputs, Tensor) else outputs[0]
    if not isinstance(logits, Tensor):
        logits = torch.cat(
            [flatten_feature_maps([level]).reshape(-1, head.cls_out_channels) for level in logits]
        )
    logits = logits.flatten(0, -2)
    return logits.sigmoid() if getattr(head, "use_sigmoid_cls", True) else logits.softmax(1)[:, :-1]


def compute_heatmaps(
    model: nn.Module,
    pixels: NDArray,
    layers: Sequence[str],
    score_threshold: float,
    label: int | None,
    pooled: bool = False,
) -> tuple[NDArray, float]:
    """Return the (layers, H, W) heatmaps of padded (H, W, C) uint8 `pixels`, and the maximum score.

    The target is the sum of the scores that reach `score_threshold`, or else the maximum score. The heatmap of a
    layer with several feature maps is the sum over them.

    Args:
        label: Restricts the target to this class.
        pooled: Weight each channel by its mean gradient, as the original Grad-CAM does. The default is
            element-wise, as in HiResCAM: a detection depends on few locations, so pooling also highlights the
            channel's unrelated activations.
    """
    activations: dict[str, list[Tensor]] = {name: [] for name in layers}
    with ExitStack() as stack, torch.enable_grad():
        for name, feature_maps in activations.items():
            hook = model.get_submodule(name).register_forward_hook(
                partial(_record_feature_maps, feature_maps)
            )
            stack.callback(hook.remove)
        device = next(model.parameters()).device
        inputs = to_network_input(torch.tensor(pixels[None], device=device)).requires_grad_()
        scores = compute_class_scores(model, inputs)
        if label is not None:
            scores = scores[:, label]
        max_score = scores.max().item()
        target = scores[scores >= min(score_threshold, max_score)].sum()
    if unused := [name for name, feature_maps in activations.items() if not feature_maps]:
        raise UserError(
            f"The layer '{unused[0]}' outputs no feature map. Choose a submodule or another layer."
        )
    heatmaps = np.zeros((len(layers), *pixels.shape[:2]), np.float32)
    for heatmap, name in zip(heatmaps, layers, strict=True):
        gradients = torch.autograd.grad(target, activations[name], retain_graph=True, materialize_grads=True)
        for feature_map, gradient in zip(activations[name], gradients, strict=True):
            weights = gradient.mean((2, 3), keepdim=True) if pooled else gradient
            cam = (feature_map.detach() * weights).sum(1, keepdim=True).relu()
            heatmap += functional.interpolate(cam, heatmap.shape, mode="bilinear")[0, 0].cpu().numpy()
    return heatmaps, max_score


def _record_feature_maps(feature_maps: list[Tensor], module: nn.Module, inputs: Any, output: Any) -> Any:
    """A forward hook. It returns clones, because the next layer may be in-place."""
    if isinstance(output, list | tuple):
        return type(output)(_record_feature_maps(feature_maps, module, inputs, item) for item in output)
    if not isinstance(output, Tensor) or output.ndim != 4 or len(output) != 1 or not output.requires_grad:
        return output
    feature_maps.append(output)
    return output.clone()
