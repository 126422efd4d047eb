import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmtiny.ops.boxes import rbox_to_corners
from mmtiny.ops.nms import batched_nms
from mmtiny.ops.rotated_boxes import (
    decode_rboxes,
    encode_angles,
    polygons_to_rboxes,
    quad_iou,
    rbox_to_unrotated_xyxy,
)
from mmtiny.structures.detection_array import LABEL_COLUMN, SCORE_COLUMN, build_detection_array, get_quads
from rotated_box_helpers import compute_shapely_iou

# isort: split
from mmcv import ops


def generate_rboxes(seed, count, center_range=60):
    rng = np.random.default_rng(seed)
    return rng.random((count, 5)) * [center_range, center_range, 40, 20, 2 * math.pi] + [0, 0, 2, 2, -math.pi]


@given(st.integers(0, 10_000))
def test_rotated_iou_matches_shapely(seed):
    first = generate_rboxes(seed, 40, 30)
    second = generate_rboxes(seed + 1, 40, 30)
    quads = rbox_to_corners(first), rbox_to_corners(second)
    expected = compute_shapely_iou(*quads)
    np.testing.assert_allclose(quad_iou(*quads), expected, atol=1e-9)
    iou_matrix = ops.box_iou_rotated(torch.tensor(first).float(), torch.tensor(second).float())
    np.testing.assert_allclose(iou_matrix.diagonal(), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("other_rbox", "expected_iou"),
    [
        ([0, 0, 20, 10, 0], 1),
        ([0, 0, 10, 20, math.pi / 2], 1),
        ([0, 0, 20, 10, math.pi / 2], 1 / 3),
        ([20, 0, 20, 10, 0], 0),
        ([10, 0, 20, 10, 0], 1 / 3),
        ([0, 0, 4, 2, 0.3], 0.04),
        ([0, 0, 0, 0, 0], 0),
    ],
)
def test_quad_iou_matches_hand_computed_value(other_rbox, expected_iou):
    quads = rbox_to_corners(np.array([[0, 0, 20, 10, 0], other_rbox], float))
    assert quad_iou(quads, quads[::-1]) == pytest.approx([expected_iou, expected_iou])


@pytest.mark.parametrize(("seed", "count"), [(0, 1), (1, 60), (2, 600)])
def test_rotated_nms_matches_reference_implementation(seed, count):
    boxes = generate_rboxes(seed, count, 150)
    rng = np.random.default_rng(seed)
    detections = build_detection_array(boxes, rng.random(count), (rng.random(count) < 0.1).astype(int))
    expected = []
    for index in np.argsort(-detections[:, SCORE_COLUMN]):
        same_class_indices = [
            kept_index
            for kept_index in expected
            if detections[kept_index, LABEL_COLUMN] == detections[index, LABEL_COLUMN]
        ]
        if not (
            compute_shapely_iou(get_quads(detections)[same_class_indices], get_quads(detections)[[index]])
            > 0.3
        ).any():
            expected.append(index)
    assert batched_nms(detections, 0.3).tolist() == expected
    boxes, scores, labels = (
        torch.tensor(array).float()
        for array in (boxes, detections[:, SCORE_COLUMN], detections[:, LABEL_COLUMN])
    )
    assert ops.nms_rotated(boxes, scores, 0.3, labels)[1].tolist() == expected


@given(st.integers(0, 10_000))
def test_rbox_round_trips_through_corners_and_angle_encoding(seed):
    quads = rbox_to_corners(generate_rboxes(seed, 20) + np.array([30_000, 0, 0, 0, 0]))
    rboxes = polygons_to_rboxes(list(quads))
    decoded = decode_rboxes(np.c_[rbox_to_unrotated_xyxy(rboxes), 0.3 * encode_angles(rboxes[:, 4])])
    assert (rboxes[:, 2] >= rboxes[:, 3]).all()
    assert quad_iou(rbox_to_corners(decoded), quads).min() > 0.999
