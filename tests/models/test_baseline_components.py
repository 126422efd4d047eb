"""The mask conversions of the segmentation baselines."""

import numpy as np
import pytest

from helpers import build_batch, build_named_model
from mmtiny.models.baselines.unet import extract_component_detections


def test_connected_components_become_scored_boxes():
    probabilities = np.zeros((2, 6, 8))
    probabilities[0, 1:3, 2:5] = 0.9
    probabilities[0, 1, 2] = 0.6
    probabilities[1, 5, 7] = 0.7
    probabilities[1, 0, 0] = 0.4
    np.testing.assert_allclose(
        extract_component_detections(probabilities, 0.5), [[2, 1, 5, 3, 0.85, 0], [7, 5, 8, 6, 0.7, 1]]
    )


def test_masks_are_rasterized_from_polygons_or_boxes():
    batch = build_batch([[[0, 0, 20, 20], [30, 30, 40, 50]]])
    batch["data_samples"][0].gt_instances.outlines = [np.array([[0.0, 0], [20, 0], [0, 20]]), None]
    (sample,) = build_named_model("unet").data_preprocessor(batch)["data_samples"]
    assert sample.gt_instances.masks.to_ndarray().sum((1, 2)) == pytest.approx([200, 200], abs=10)
