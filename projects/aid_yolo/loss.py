"""AID-YOLO's box loss."""

from typing import Literal

from torch import Tensor

from mmtiny.models.losses.box_losses import BoxLoss
from mmtiny.models.losses.functional import ciou, nwd
from mmtiny.registry import MODELS


@MODELS.register_module()
class NWDCIoULoss(BoxLoss):
    """A weighted sum of the NWD and CIoU losses.

    Args:
        nwd_share: The weight of NWD; that of CIoU is 1 - `nwd_share`.
        constant: NWD's length scale, in `units`.
        units: The unit of the boxes from the head. With "stride", as in public YOLOv8 ports, 12.8 equals
            102, 205 or 410 px, depending on the level.
    """

    def __init__(
        self,
        loss_weight: float = 1.0,
        nwd_share: float = 0.8,
        constant: float = 12.8,
        units: Literal["pixels", "stride"] = "pixels",
    ) -> None:
        super().__init__(loss_weight)
        if units not in ("pixels", "stride"):
            raise ValueError(f"units is {units!r}; use 'pixels' or 'stride'")
        self.nwd_weight = nwd_share
        self.constant = constant
        self.units = units

    def compute_similarity(self, pred: Tensor, target: Tensor) -> Tensor:
        return self.nwd_weight * nwd(pred, target, self.constant) + (1 - self.nwd_weight) * ciou(pred, target)
