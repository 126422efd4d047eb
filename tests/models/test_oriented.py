"""End-to-end training, inference and export of an oriented model."""

import json

import numpy as np
import pytest
import shapely
from PIL import Image, ImageDraw
from rasterio import Affine

import mmtiny
from helpers import build_named_model, write_file, write_geotiff
from mmtiny.errors import UserError
from mmtiny.ops.boxes import rbox_to_corners
from mmtiny.registry import TRANSFORMS
from rotated_box_helpers import compute_shapely_iou


def draw_rotated_bars(rng, size_wh, spacing=40):
    """An image of randomly rotated bars near the points of a grid, and their (N, 4, 2) corners."""
    image = Image.new("L", size_wh, 40)
    centers = (np.array([*np.ndindex(size_wh[0] // spacing, size_wh[1] // spacing)]) + 0.5) * spacing
    centers = centers[rng.random(len(centers)) < min(0.6, 40 / len(centers))]
    bar_count = len(centers)
    centers += rng.uniform(-4, 4, (bar_count, 2))
    angles = rng.uniform(-1.5, 1.5, bar_count)
    quads = rbox_to_corners(np.c_[centers, np.tile([28, 10], (bar_count, 1)), angles])
    for quad in quads:
        ImageDraw.Draw(image).polygon((quad - 0.5).ravel().tolist(), 220)
    return np.asarray(image), quads


@pytest.fixture(scope="module")
def oriented_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("bars")
    rng = np.random.default_rng(0)
    for split, count in (("train", 30), ("val", 6)):
        (root / "data" / split / "images").mkdir(parents=True)
        for index in range(count):
            pixels, quads = draw_rotated_bars(rng, (200, 120))
            Image.fromarray(pixels).save(root / "data" / split / f"images/{split}{index}.png")
            lines = (" ".join([*map(str, quad.ravel()), "=bar/1 0"]) for quad in quads)
            write_file(root / "data" / split / f"labelTxt/{split}{index}.txt", "\n".join(lines))
    options = {"crop_size": 64, "train_cfg.max_iters": 300, "train_cfg.val_interval": 300}
    assert mmtiny.train("speck_oriented", root / "data", root / "run", cfg_options=options)["mAP75"] > 0.8
    return root


@pytest.mark.parametrize("predictions", ["predictions.json", "yolo"])
def test_prediction_files_give_same_metrics_as_model(oriented_root, tmp_path, predictions):
    weights = oriented_root / "run/best.pth"
    data = oriented_root / "data"
    mmtiny.predict(weights, data / "val", tmp_path, score_threshold=0, pictures=False, formats=["yolo"])
    test_metrics = mmtiny.test(weights)
    file_metrics = mmtiny.score(data, tmp_path / predictions)
    assert file_metrics["oriented"]
    assert file_metrics["mAP"] == pytest.approx(test_metrics["mAP"], abs=2e-3)
    assert mmtiny.test(weights, tta=True)["mAP50"] > 0.95


def test_large_geotiff_gives_same_corners_in_every_output_format(oriented_root, tmp_path):
    pixels, quads = draw_rotated_bars(np.random.default_rng(1), (1792, 160))
    image_path = write_geotiff(
        tmp_path / "P 01.tif", pixels[..., None], crs="EPSG:4326", transform=Affine(1e-3, 0, 10, 0, -1e-3, 5)
    )
    formats = ["dota_submission", "csv", "dota"]
    (image,) = mmtiny.predict(
        oriented_root / "run/best.pth", image_path, tmp_path / "out", formats=formats, score_threshold=0.3
    )
    detected_quads = np.array(image.objects.outlines)
    assert len(detected_quads) == len(quads)
    assert compute_shapely_iou(detected_quads[:, None], quads[None]).max(0).min() > 0.6

    features = json.loads((tmp_path / "out/predictions.geojson").read_text())["features"]
    rings = np.array([feature["geometry"]["coordinates"][0] for feature in features])
    assert shapely.is_ccw(shapely.linearrings(rings)).all()
    assert compute_shapely_iou((rings - [10, 5]) * [1e3, -1e3], detected_quads).min() > 0.999
    (submission,) = (tmp_path / "out/dota_submission").iterdir()
    rows = np.array([line.split() for line in submission.read_text().splitlines()])
    assert submission.name == "Task1_-bar-1.txt"
    assert set(rows[:, 0]) == {"P_01"}
    np.testing.assert_allclose(
        rows[:, 1:].astype(float), np.c_[image.objects.scores, detected_quads.reshape(-1, 8)], atol=1e-3
    )
    dota_coordinates = np.loadtxt(tmp_path / "out/dota/P 01.txt", usecols=range(8))
    csv_coordinates = np.loadtxt(
        tmp_path / "out/predictions.csv", delimiter=",", skiprows=1, usecols=range(8, 16)
    )
    np.testing.assert_allclose(
        [dota_coordinates, csv_coordinates], [detected_quads.reshape(-1, 8)] * 2, atol=1e-3
    )
    chroma = np.ptp(np.asarray(Image.open(tmp_path / "out/pictures/P 01.jpg")), axis=2)
    x, y = ((detected_quads[:, 0] + detected_quads[:, 1]) / 2).astype(int).T
    assert np.median(chroma[y, x]) > 60


def test_onnx_export_predicts_same_corners(oriented_root, tmp_path):
    weights = oriented_root / "run/best.pth"
    pixels = draw_rotated_bars(np.random.default_rng(2), (200, 120))[0]
    mmtiny.export(weights, "onnx", tmp_path / "model.onnx")
    expected, actual = (
        mmtiny.Detector(path, score_threshold=0.3).predict(pixels)
        for path in (weights, tmp_path / "model.onnx")
    )
    assert len(expected) > 2
    np.testing.assert_allclose(actual.outlines, expected.outlines, atol=0.01)


def test_transform_that_moves_only_boxes_is_rejected(oriented_root, tmp_path):
    pipeline = [{"type": "ObjectCrop"}, {"type": "Shift"}]

    @TRANSFORMS.register_module(force=True)
    class Shift:
        def __call__(self, sample):
            return sample | {"gt_bboxes": sample["gt_bboxes"] + 1}

    with pytest.raises(UserError, match="Shift changes gt_bboxes and not gt_outlines"):
        mmtiny.train(
            "speck_oriented", oriented_root / "data", tmp_path, cfg_options={"train_pipeline": pipeline}
        )


def test_missing_mmrotate_error_names_the_extra(monkeypatch):
    monkeypatch.setattr("mmtiny.compat.mmdet_patches.find_spec", lambda name: None)
    with pytest.raises(UserError, match="oriented extra"):
        build_named_model("retinanet_oriented")
