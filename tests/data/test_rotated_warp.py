import math

import numpy as np
import pytest

from mmtiny.data.pipeline.warp_plan import ScaleFlip, WarpPlan
from mmtiny.ops.boxes import points_to_xyxy
from mmtiny.ops.rotated_boxes import polygons_to_rboxes
from rotated_box_helpers import build_rotated_instances


@pytest.mark.parametrize(
    ("scale_flip", "expected_angle"),
    [
        (ScaleFlip(2, 2), 0.5),
        (ScaleFlip(-1, 1), -0.5),
        (ScaleFlip(1, -1, True), 0.5 - math.pi / 2),
        (ScaleFlip(-1, -1, True), math.pi / 2 - 0.5),
    ],
)
def test_warp_transforms_polygons_with_their_boxes(scale_flip, expected_angle):
    plan = WarpPlan(200, 0.4, load_polygons=True)
    plan.add_image(
        0, (100, 60), build_rotated_instances([[40, 20, 30, 8, 0.5]]), scale_flip, (50, 30), (100, 100)
    )
    sample = plan.to_sample()
    np.testing.assert_allclose(
        points_to_xyxy(np.array(sample["gt_outlines"])), sample["gt_bboxes"], atol=1e-4
    )
    assert polygons_to_rboxes(sample["gt_outlines"])[0, 4] == pytest.approx(expected_angle, abs=1e-5)
