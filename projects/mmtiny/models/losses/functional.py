"""Similarity of paired boxes. Inputs are (N, 4) xyxy tensors; results are (N,) float32, 1 for equal boxes."""

import math

import torch
from torch import Tensor

EPS = 1e-7


class _PairGeometry:
    """Quantities that the IoU variants share: (N, 2) sizes and center offsets, and the (N,) IoU."""

    def __init__(self, pred: Tensor, target: Tensor) -> None:
        pred_min, pred_max = pred.float().chunk(2, dim=-1)
        target_min, target_max = target.float().chunk(2, dim=-1)
        self.pred_wh = pred_max - pred_min
        self.target_wh = target_max - target_min
        self.center_offset = (target_min + target_max - pred_min - pred_max) / 2
        self.enclosing_wh = pred_max.maximum(target_max) - pred_min.minimum(target_min)
        intersection = _compute_area((pred_max.minimum(target_max) - pred_min.maximum(target_min)).relu())
        self.iou = intersection / (
            _compute_area(self.pred_wh) + _compute_area(self.target_wh) - intersection + EPS
        )


def _compute_area(size_wh: Tensor) -> Tensor:
    return size_wh[..., 0] * size_wh[..., 1]


def _compute_aspect_angle(size_wh: Tensor) -> Tensor:
    return torch.atan2(size_wh[..., 0], size_wh[..., 1] + EPS)


def ciou(pred: Tensor, target: Tensor) -> Tensor:
    """Complete IoU (Zheng et al., 2020): IoU minus penalties for center distance and aspect ratio."""
    pair = _PairGeometry(pred, target)
    distance_cost = pair.center_offset.square().sum(-1) / (pair.enclosing_wh.square().sum(-1) + EPS)
    aspect_cost = (
        4
        / math.pi**2
        * (_compute_aspect_angle(pair.target_wh) - _compute_aspect_angle(pair.pred_wh)).square()
    )
    alpha = (aspect_cost / (1 - pair.iou + aspect_cost + EPS)).detach()
    return pair.iou - distance_cost - alpha * aspect_cost


def siou(pred: Tensor, target: Tensor, theta: float = 4.0) -> Tensor:
    """SCYLLA IoU (Gevorgyan, 2022). Unlike MMYOLO's, it stays finite for coincident centers and empty boxes."""
    pair = _PairGeometry(pred, target)
    angle_cost = 2 * _compute_area(pair.center_offset).abs() / (pair.center_offset.square().sum(-1) + EPS)
    relative_offset = (pair.center_offset / (pair.enclosing_wh + EPS)).square()
    distance_cost = (1 - torch.exp((angle_cost[..., None] - 2) * relative_offset)).sum(-1)
    size_differences = (pair.pred_wh - pair.target_wh).abs() / (pair.pred_wh.maximum(pair.target_wh) + EPS)
    shape_cost = (1 - torch.exp(-size_differences)).pow(theta).sum(-1)
    return pair.iou - (distance_cost + shape_cost) / 2


def nwd(pred: Tensor, target: Tensor, constant: float) -> Tensor:
    """Normalized Wasserstein distance (Wang et al., 2021). `constant` is a length in the unit of the boxes."""
    # The squared center offsets and half-size differences sum to half the squared corner offsets.
    squared_distance = (pred.float() - target.float()).square().sum(-1) / 2
    return torch.exp(-(squared_distance + EPS).sqrt() / constant)


def rotate_center_offsets(pred: Tensor, target: Tensor, angles: Tensor) -> Tensor:
    """Shift unrotated `pred` boxes so that each center offset is expressed along its rotated target's axes.

    `angles` are the targets' (N,) angles in radians. Returns (N, 4) xyxy boxes.
    """
    offsets = (pred[:, :2] + pred[:, 2:] - target[:, :2] - target[:, 2:]) / 2
    x, y = offsets.unbind(1)
    cos = angles.cos()
    sin = angles.sin()
    rotated_offsets = torch.stack([x * cos + y * sin, y * cos - x * sin], 1)
    return pred + (rotated_offsets - offsets).repeat(1, 2)
