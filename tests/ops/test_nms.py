import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from mmtiny.errors import UserError
from mmtiny.ops.nms import PostprocessConfig, batched_nms


@given(st.integers(0, 10**6), st.sampled_from([0.3, 0.5, 0.7]))
def test_batched_nms_matches_torchvision(seed, threshold):
    rng = np.random.default_rng(seed)
    top_left = rng.uniform(0, 60, (150, 2))
    detections = np.c_[
        top_left,
        top_left + rng.uniform(0.1, 40, (150, 2)),
        rng.uniform(0.01, 1, 150),
        rng.integers(3, size=150),
    ]
    tensor = torch.from_numpy(detections)
    assert (
        batched_nms(detections, threshold).tolist()
        == ops.batched_nms(tensor[:, :4], tensor[:, 4], tensor[:, 5], threshold).tolist()
    )


@pytest.mark.parametrize("box_size", [4, 40])
def test_detection_limit_keeps_top_scores_after_nms(box_size):
    rng = np.random.default_rng(0)
    top_left = rng.uniform(0, 100, (900, 2))
    scores = rng.uniform(0.01, 1, (900, 1))
    boxes = np.c_[top_left, top_left + box_size]
    expected = boxes[batched_nms(np.c_[boxes, scores, np.zeros(900)], 0.1)[:12]]
    np.testing.assert_array_equal(
        PostprocessConfig(0, 900, 0.1, 12).postprocess_predictions(boxes, scores, (200, 200))[:, :4], expected
    )


def test_non_finite_output_raises():
    with pytest.raises(UserError, match="not finite"):
        PostprocessConfig(0.001, 2, 0.5, 10).postprocess_predictions(
            np.ones((5, 4)), np.array([[0.1], [0.2], [np.nan], [0.3], [0]]), (9, 9)
        )
