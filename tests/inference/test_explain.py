import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import mmtiny
from helpers import build_named_model, write_file
from mmtiny.cli.main import main
from mmtiny.data.synthetic import generate_image
from mmtiny.errors import UserError
from mmtiny.inference import explainer
from mmtiny.inference.grad_cam import compute_class_scores, compute_heatmaps


class TwoChannelModel(nn.Module):
    """Its logit is twice the first channel minus the second, after an in-place ReLU."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Conv2d(2, 2, 1, bias=False)
        self.bbox_head = nn.Conv2d(2, 1, 1, bias=False)
        self.backbone.weight.data = torch.eye(2)[..., None, None]
        self.bbox_head.weight.data = torch.tensor([2.0, -1]).reshape(1, 2, 1, 1)

    def extract_feat(self, inputs):
        return self.backbone(inputs).relu_()


@pytest.mark.parametrize(("pooled", "expected"), [(False, [[1, 0], [0, 0]]), (True, [[0.25, 0.1], [0, 0]])])
def test_grad_cam_matches_hand_computed_values(pooled, expected):
    pixels = np.array([[[255, 255], [51, 0]], [[0, 255], [0, 0]]], np.uint8)
    heatmaps, max_score = compute_heatmaps(
        TwoChannelModel(), pixels, ["backbone"], score_threshold=0.7, label=None, pooled=pooled
    )
    expected_score = 1 / (1 + np.exp(-1))
    assert max_score == pytest.approx(expected_score)
    np.testing.assert_allclose(
        heatmaps[0], expected_score * (1 - expected_score) * np.array(expected), rtol=1e-5
    )


@pytest.mark.parametrize("name", ["efficientdet_d0", "ssd", "rtdetr_r50", "unet", "yolov10_s"])
def test_class_scores_are_differentiable_for_each_head_type(name):
    inputs = torch.rand(1, 3, 64, 64, requires_grad=True)
    model = build_named_model(name, class_count=3)
    model.init_weights()
    scores = compute_class_scores(model.eval(), inputs)
    assert scores.shape[1] == 3
    assert scores.requires_grad
    assert 0 <= scores.min() <= scores.max() <= 1


@pytest.mark.parametrize("max_input_size", [1024, 256])
def test_heatmap_concentrates_on_objects_with_and_without_tiling(
    trained_work_dir, tmp_path, monkeypatch, max_input_size
):
    monkeypatch.setattr(explainer, "MAX_INPUT_SIZE", max_input_size)
    image, ground_truth = generate_image(np.random.default_rng(3), (410, 130))
    detector = mmtiny.Detector(trained_work_dir / "best.pth")
    grad_cam = explainer.Explainer(trained_work_dir / "best.pth", detector, [], None, None)
    (heatmap,), has_detections = grad_cam._compute_heatmaps(detector.create_source(image), image.size)
    object_mask = np.zeros(heatmap.shape, bool)
    for left, top, right, bottom in ground_truth.boxes.astype(int):
        object_mask[top:bottom, left:right] = True
    assert has_detections
    assert heatmap[object_mask].mean() > 3 * heatmap[~object_mask].mean()


def test_contact_sheet_has_row_per_model_and_column_per_layer(trained_work_dir, synthetic_dataset, tmp_path):
    weights = trained_work_dir / "best.pth"
    image_path = synthetic_dataset / "val/val_0000.jpg"
    arguments = [
        weights,
        image_path,
        write_file(tmp_path / "bad.jpg", "not an image"),
        "--out",
        tmp_path / "out",
    ]
    flags = ["--beside", "speck_hit_uav", "--layers", "backbone", "neck"]
    assert main(["explain", *map(str, arguments), *flags]) == 2
    assert Image.open(tmp_path / "out/val_0000.gradcam.jpg").size == (3 * 518, 2 * (307 + 28) + 44)
    with pytest.raises(UserError, match=r"no layer 'stage9'.*backbone\.stage4"):
        mmtiny.explain(weights, image_path, tmp_path, layers=["stage9"])
    with pytest.raises(UserError, match="no class 'car'"):
        mmtiny.explain(weights, image_path, tmp_path, class_name="car")
