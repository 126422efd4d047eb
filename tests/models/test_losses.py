import pytest
import torch
from torchvision.ops import complete_box_iou_loss

from aid_yolo import NWDCIoULoss
from mmtiny.models import CIoULoss, SIoULoss
from mmtiny.models.losses.functional import ciou, siou

# isort: split
from mmyolo.models.losses import bbox_overlaps

PRED = torch.tensor([[0.0, 0, 16, 16]])
TARGET = torch.tensor([[4.0, 0, 20, 20]])


@pytest.mark.parametrize(
    ("loss", "unit", "expected"),
    [
        (CIoULoss(), 1, 0.525049),
        (SIoULoss(), 1, 0.529937),
        (NWDCIoULoss(nwd_share=1), 1, 0.318005),
        (NWDCIoULoss(), 1, 0.359414),
        (NWDCIoULoss(nwd_share=1), 8, 0.046715),
        (NWDCIoULoss(), 8, 0.142382),
    ],
)
def test_loss_matches_hand_computed_value(loss, unit, expected):
    assert loss(PRED / unit, TARGET / unit).item() == pytest.approx(expected, abs=2e-6)


def test_ciou_and_siou_match_torchvision_and_mmyolo():
    boxes = torch.rand(2, 2000, 4, generator=torch.Generator().manual_seed(0)) * 50
    boxes[..., 2:] += boxes[..., :2] + 1
    pred, target = boxes
    torch.testing.assert_close(1 - ciou(pred, target), complete_box_iou_loss(pred, target), atol=1e-5, rtol=0)
    torch.testing.assert_close(
        siou(pred, target), bbox_overlaps(pred, target, "siou", "xyxy"), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("loss", [CIoULoss(), SIoULoss(), NWDCIoULoss()])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_equal_and_degenerate_boxes_have_finite_gradients(loss, dtype):
    target = torch.tensor([[0, 0, 640, 640], [5, 5, 5, 9], [5, 5, 5, 5], [1, 1, 2, 2]], dtype=dtype)
    pred = target.clone().requires_grad_()
    loss(pred, target).backward()
    assert pred.grad.isfinite().all()
    assert loss(pred[:1], target[:1]).item() == pytest.approx(0, abs=1e-4)
