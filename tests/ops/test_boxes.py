import numpy as np
import pytest

from mmtiny.ops.boxes import box_iou, compute_box_intersections

BOX = np.array([0.0, 0, 4, 4])


@pytest.mark.parametrize(
    ("other_box", "intersection", "iou", "ios"),
    [
        ([0, 0, 4, 4], 16, 1, 1),
        ([2, 0, 6, 4], 8, 1 / 3, 1 / 2),
        ([1, 1, 3, 3], 4, 1 / 4, 1),
        ([4, 0, 8, 4], 0, 0, 0),
        ([6, 6, 8, 8], 0, 0, 0),
        ([2, 2, 2, 2], 0, 0, 0),
    ],
    ids=["identical", "partial", "nested", "touching", "disjoint", "empty"],
)
def test_overlap_matches_hand_computed_value(other_box, intersection, iou, ios):
    other_boxes = np.array([other_box], float)
    assert compute_box_intersections(BOX, other_boxes).tolist() == [intersection]
    assert box_iou(BOX, other_boxes).tolist() == [iou]
    assert box_iou(BOX, other_boxes, mode="ios").tolist() == [ios]


def test_box_iou_broadcasts_to_pairwise_matrix():
    boxes = np.array([BOX, BOX + 2, [9, 9, 9, 9]])
    assert box_iou(boxes[:, None], boxes).tolist() == [[1, 1 / 7, 0], [1 / 7, 1, 0], [0, 0, 0]]
    assert box_iou(boxes[:, None], boxes[:0]).shape == (3, 0)
