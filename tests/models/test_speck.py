import pytest
import torch

from helpers import build_data_sample, build_named_model
from mmtiny.models.fusion import fuse_model
from mmtiny.models.speck import BINS


def test_decode_boxes_matches_hand_computed_box():
    logits = torch.full((1, 4, len(BINS)), -50.0)
    for side, distances in enumerate([(-0.5,), (0.25, 0.75), (2,), (16,)]):
        logits[0, side, [BINS.index(distance) for distance in distances]] = 0
    head = build_named_model("speck").bbox_head
    box = head.decode_boxes(logits.flatten(1), torch.tensor([[20.0, 28.0]]), torch.tensor([[8.0]]))
    assert box.tolist() == [pytest.approx([24, 24, 36, 156])]


def test_dfl_target_interpolates_between_adjacent_bins():
    logits = torch.zeros(1, 4 * len(BINS), requires_grad=True)
    distances = torch.tensor([[-0.75, 0.5, 7.375, 1.0]])
    weight = torch.ones(1)
    build_named_model("speck").bbox_head._compute_dfl_loss(logits, distances, weight, weight).sum().backward()
    target_distribution = 1 / len(BINS) - 4 * logits.grad.view(4, -1)
    assert (target_distribution @ torch.tensor(BINS)).tolist() == pytest.approx(
        distances[0].tolist(), abs=1e-4
    )
    assert target_distribution[2, BINS.index(10)] == pytest.approx(0.25)


@pytest.mark.parametrize("levels", [[8], [4, 8, 16], [8, 16, 32]])
def test_any_levels_give_all_gradients_and_equal_fused_outputs(levels):
    model = build_named_model("speck", overrides={"levels": levels})
    images = torch.rand(2, 3, 64, 96)
    class_maps, box_maps = model(images, mode="tensor")
    assert [output_map.shape[1:] for output_map in class_maps] == [
        (2, 64 // stride, 96 // stride) for stride in levels
    ]
    sum(output_map.square().sum() for output_map in (*class_maps, *box_maps)).backward()
    assert all(weight.grad is not None for weight in model.parameters())
    expected = model.eval()(images, mode="tensor")
    torch.testing.assert_close(fuse_model(model)(images, mode="tensor"), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("corner", [0, 5, 7.5, 8, 62])
def test_assigner_gives_sub_stride_box_a_positive_sample(corner):
    model = build_named_model("speck")
    losses = model.loss(
        torch.rand(1, 3, 64, 64), [build_data_sample([[corner, corner, corner + 2, corner + 2]])]
    )
    assert losses["unassigned"] == 0
    assert losses["loss_bbox"] > 0
