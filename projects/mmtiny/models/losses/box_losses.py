"""Box losses with MMDetection's calling convention."""

from mmdet.models.losses import weight_reduce_loss
from torch import Tensor, nn

from mmtiny.models.losses.functional import ciou, siou
from mmtiny.registry import MODELS


class BoxLoss(nn.Module):
    """The weighted mean of 1 minus the similarity of each prediction and its target."""

    def __init__(self, loss_weight: float = 1.0) -> None:
        super().__init__()
        self.loss_weight = loss_weight

    def compute_similarity(self, pred: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: Tensor | float | None = None,
    ) -> Tensor:
        """`pred` and `target` are (N, 4) xyxy, `weight` is (N,); the sum is divided by `avg_factor` or N."""
        losses = 1 - self.compute_similarity(pred, target)
        return self.loss_weight * weight_reduce_loss(losses, weight, "mean", avg_factor)


@MODELS.register_module()
class CIoULoss(BoxLoss):
    """The Complete IoU loss (Zheng et al., 2020)."""

    def compute_similarity(self, pred: Tensor, target: Tensor) -> Tensor:
        return ciou(pred, target)


@MODELS.register_module()
class SIoULoss(BoxLoss):
    """AS-YOLO's regression loss (its Eq. 6 to 15). `theta` is the exponent of the shape cost."""

    def __init__(self, loss_weight: float = 1.0, theta: float = 4.0) -> None:
        super().__init__(loss_weight)
        self.theta = theta

    def compute_similarity(self, pred: Tensor, target: Tensor) -> Tensor:
        return siou(pred, target, self.theta)
