import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import build_data_sample, build_named_model
from mmtiny.models import SparseTaskAlignedAssigner
from mmtiny.models.task_modules.prior_grid import PriorGrid
from mmtiny.registry import MODELS

# isort: split
from mmengine.config import ConfigDict

CPU = torch.device("cpu")


def generate_features(input_size=128, batch_size=2):
    torch.manual_seed(1)
    return [
        torch.randn(batch_size, 8 * stride, input_size // stride, input_size // stride)
        for stride in (8, 16, 32)
    ]


@given(st.lists(st.tuples(*[st.integers(-10, 70)] * 2, *[st.integers(0, 60)] * 2), max_size=6))
def test_find_anchors_in_boxes_matches_dense_mask(xywh_boxes):
    grid = PriorGrid([(6, 8), (3, 4)], [8, 16], CPU)
    boxes = torch.tensor(xywh_boxes, dtype=torch.float32).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    inside_mask = ((grid.centers > boxes[:, None, :2]) & (grid.centers < boxes[:, None, 2:])).all(2)
    assert np.stack(grid.find_anchors_in_boxes(boxes.numpy()), 1).tolist() == inside_mask.nonzero().tolist()


def test_candidate_count_is_linear_in_box_count():
    grid = PriorGrid([(128, 128), (64, 64), (32, 32)], [8, 16, 32], CPU)
    corners = torch.rand(3000, 2, generator=torch.Generator().manual_seed(0)) * 1000
    box_indices, _ = grid.find_anchors_in_boxes(torch.cat([corners, corners + 16], 1).numpy())
    assert len(box_indices) <= 3000 * (4 + 1 + 1)


def test_assigner_matches_hand_computed_values():
    gt_indices = np.array([0, 0, 0, 2, 2])
    anchor_indices = np.array([0, 1, 2, 1, 3])
    scores = torch.tensor([0.5, 1, 0.1, 0.5, 0.25])
    ious = torch.tensor([0.6, 0.5, 0.9, 0.8, 0.4])
    selected_indices, is_positive, target_scores = SparseTaskAlignedAssigner(topk=2, alpha=1, beta=1)(
        gt_indices, anchor_indices, scores, ious
    )
    # Box 0 selects anchor points 0 and 1. Anchor point 1 goes to box 2, which has the higher IoU.
    assert selected_indices.tolist() == [1, 0, 3, 4]
    assert is_positive.tolist() == [False, True, True, True]
    assert target_scores.tolist() == pytest.approx([0, 0.6, 0.8, 0.8 * 0.1 / 0.4])


def test_assigner_gives_anchor_point_to_only_one_of_identical_boxes():
    values = torch.full((2,), 0.5)
    _, is_positive, target_scores = SparseTaskAlignedAssigner()(
        np.array([0, 1]), np.array([7, 7]), values, values
    )
    assert is_positive.tolist() == [True, False]
    assert target_scores.tolist() == [0.5, 0]


def test_losses_match_mmyolo_head():
    head = build_named_model("yolov8_n").bbox_head
    assigner = {"type": "mmyolo.BatchTaskAlignedAssigner", "num_classes": 2, "use_ciou": True}
    reference_head = MODELS.build(
        ConfigDict(
            type="mmyolo.YOLOv8Head",
            _scope_="mmyolo",
            head_module={"type": "YOLOv8HeadModule", "num_classes": 2, "in_channels": [64, 128, 256]},
            train_cfg={"assigner": assigner | {"topk": 10, "alpha": 0.5, "beta": 6.0, "eps": 1e-12}},
        )
    )
    reference_head.head_module = head.head_module
    samples = [
        build_data_sample([[5, 9, 110, 120], [130, 140, 250, 230]], [0, 1]),
        build_data_sample([[30, 20, 200, 180]], [1]),
    ]
    expected = reference_head.loss(generate_features(256), samples)
    actual = head.loss(generate_features(256), samples)
    for name, value in expected.items():
        assert actual[name].item() == pytest.approx(value.item() / len(samples), rel=1e-4)


def test_ignore_region_has_no_class_gradient():
    head = build_named_model("yolov8_n").bbox_head
    class_maps, distance_maps = head(generate_features(batch_size=1))
    sample = build_data_sample([[8, 8, 40, 40]], ignored_boxes=[[0, 0, 128, 64]])
    losses = head.loss_by_feat(
        class_maps, distance_maps, [sample.gt_instances], [{}], [sample.ignored_instances]
    )
    has_gradient = torch.autograd.grad(losses["loss_cls"], class_maps[0])[0][0, 0] != 0
    assert has_gradient[8:].all()
    assert has_gradient[1:5, 1:5].any()
    assert not has_gradient[:8, 5:].any()


def test_box_loss_receives_boxes_in_configured_units():
    targets_by_unit = {}
    for units in ("pixels", "stride"):
        head = build_named_model("aid_yolo", overrides={"model.bbox_head.loss_bbox.units": units}).bbox_head
        head.loss_bbox.register_forward_pre_hook(
            lambda _, boxes, units=units: targets_by_unit.update({units: boxes[1].tolist()})
        )
        head.loss(generate_features(batch_size=1), [build_data_sample([[1, 2, 7, 6]])])
    assert targets_by_unit == {"pixels": [[1, 2, 7, 6]], "stride": [[0.125, 0.25, 0.875, 0.75]]}


def test_box_between_anchor_points_is_counted_as_unassigned():
    losses = build_named_model("yolov8_n").bbox_head.loss(
        generate_features(batch_size=1), [build_data_sample([[5, 5, 7, 7], [20, 20, 60, 60]])]
    )
    assert losses["unassigned"].item() == 0.5


def test_predict_by_feat_matches_hand_computed_box():
    head = build_named_model("yolov8_n").bbox_head
    class_maps = [torch.full((1, 2, 64 // stride, 96 // stride), -20.0) for stride in (8, 16, 32)]
    distance_maps = [torch.zeros(1, 64, *level.shape[2:]) for level in class_maps]
    class_maps[1][0, 1, 1, 3] = 0
    distance_maps[1][0, [1, 16 + 0, 32 + 4, 48 + 2], 1, 3] = 50
    img_meta = {"img_shape": (64, 90), "scale_factor": (2.0, 2.0)}
    (detections,) = head.predict_by_feat(class_maps, distance_maps, [img_meta], rescale=True)
    # The anchor point is (56, 24). The right side is clipped to the image width, 90.
    assert detections.bboxes.tolist() == [[20, 12, 45, 28]]
    assert detections.labels.tolist() == [1]
    assert detections.scores.tolist() == [0.5]
