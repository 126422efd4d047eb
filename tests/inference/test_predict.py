import copy
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import mmtiny
from helpers import load_dataset, needs_cuda, write_dicom, write_file, write_image
from mmtiny.cli.main import main
from mmtiny.data.synthetic import generate_image
from mmtiny.errors import UserError
from mmtiny.inference import tiling
from mmtiny.inference.backends.pytorch import MMDetBackend
from mmtiny.inference.loader import load_predictor
from mmtiny.inference.predictor import Predictor
from mmtiny.inference.torch_loader import build_predictor
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.io.privacy import compute_pseudonym_stem
from mmtiny.metrics.average_precision import evaluate_detections
from mmtiny.ops.boxes import compute_centers


@pytest.fixture(scope="module")
def predictor(trained_work_dir):
    return load_predictor(trained_work_dir / "best.pth")


def test_validation_test_and_score_give_same_map(trained_work_dir, synthetic_dataset, tmp_path):
    val_metrics = json.loads((trained_work_dir / "scores.json").read_text())
    test_metrics = mmtiny.test(trained_work_dir / "best.pth")
    mmtiny.predict(
        trained_work_dir / "best.pth", synthetic_dataset / "val", tmp_path, score_threshold=0, pictures=False
    )
    file_metrics = mmtiny.score(synthetic_dataset, tmp_path / "predictions.json")
    assert test_metrics["mAP"] == val_metrics["mAP"] == pytest.approx(file_metrics["mAP"], abs=1e-4)
    assert not (tmp_path / "pictures").exists()


def test_classes_are_matched_by_name_across_formats(trained_work_dir, synthetic_dataset, tmp_path):
    mmtiny.convert_data(synthetic_dataset, tmp_path / "voc", "voc")
    (tmp_path / "voc/classes.txt").unlink()
    assert load_dataset(tmp_path / "voc").classes == ["cross", "disc", "square"]
    assert (
        mmtiny.test(trained_work_dir / "best.pth", tmp_path / "voc")["classes"]
        == mmtiny.test(trained_work_dir / "best.pth")["classes"]
    )
    for path in (tmp_path / "voc/Annotations").iterdir():
        path.write_text(path.read_text().replace("disc", "ring"))
    with pytest.raises(UserError, match="has boxes of ring"):
        mmtiny.test(trained_work_dir / "best.pth", tmp_path / "voc")


def test_training_images_in_evaluation_split_are_reported(trained_work_dir, synthetic_dataset, tmp_path):
    dataset_root = shutil.copytree(synthetic_dataset, tmp_path / "data")
    shutil.copy(dataset_root / "train/train_0005.jpg", dataset_root / "val/val_0002.jpg")
    assert mmtiny.test(trained_work_dir / "best.pth", dataset_root)["trained_on"] == ["val/val_0002.jpg"]


def test_path_array_and_exif_rotated_inputs_give_same_boxes(trained_work_dir, tmp_path):
    image, _ = generate_image(np.random.default_rng(5), (203, 117))
    exif = Image.Exif()
    exif[0x0112] = 6
    image.save(tmp_path / "plain.png")
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.png", exif=exif)
    detector = mmtiny.Detector(trained_work_dir / "best.pth")
    expected = detector.predict(np.asarray(image))
    assert len(expected)
    inputs = [
        image,
        tmp_path / "plain.png",
        str(tmp_path / "rotated.png"),
        np.asarray(image.convert("RGBA")),
    ]
    for actual in [*map(detector.predict, inputs), *detector.predict_all(inputs)]:
        np.testing.assert_array_equal(actual.boxes, expected.boxes)
    assert not np.array_equal(detector.predict(np.asarray(image)[..., ::-1]).scores, expected.scores)
    for record in mmtiny.predict(trained_work_dir / "best.pth", tmp_path, tmp_path / "out"):
        np.testing.assert_array_equal(record.objects.boxes, expected.boxes)


def test_resize_and_flip_tta_return_original_coordinates(predictor):
    image, ground_truth = generate_image(np.random.default_rng(5), (203, 117))
    upscaled_pixels = np.asarray(image).repeat(2, 0).repeat(2, 1)
    resizing_predictor = build_predictor(
        predictor.backend.model, predictor.classes, PreprocessConfig(3, input_size=203)
    )
    np.testing.assert_allclose(
        resizing_predictor.predict_image(upscaled_pixels).boxes,
        2 * predictor.predict_image(np.asarray(image)).boxes,
        atol=1e-3,
    )
    tta_detections = predictor.with_options(flip_tta=True).predict_image(np.asarray(image))
    centers = compute_centers(tta_detections.filter_by_score(0.4).boxes)[:, None]
    assert len(centers)
    is_inside = ((centers > ground_truth.boxes[:, :2]) & (centers < ground_truth.boxes[:, 2:])).all(2)
    assert is_inside.any(1).all()


def test_tiled_inference_matches_untiled_map(predictor, monkeypatch):
    image, ground_truth = generate_image(np.random.default_rng(1), (900, 700))
    untiled_metrics = evaluate_detections(
        [ground_truth], [predictor.predict_image(np.asarray(image))], predictor.classes
    )
    monkeypatch.setattr(tiling, "MAX_TILE_SIZE", 320)
    tiled_metrics = evaluate_detections(
        [ground_truth], [predictor.predict_image(np.asarray(image))], predictor.classes
    )
    assert tiled_metrics["mAP50"] == pytest.approx(untiled_metrics["mAP50"], abs=0.05)
    assert untiled_metrics["mAP50"] > 0.5


def test_directory_with_mixed_file_types_is_processed(trained_work_dir, synthetic_dataset, tmp_path, capsys):
    for subdirectory in ("a", "b"):
        shutil.copy(
            synthetic_dataset / "val/val_0000.jpg",
            write_file(tmp_path / "in" / subdirectory / "notes.txt", "").with_name("x.JPG"),
        )
    write_dicom(tmp_path / "in/run.dcm", np.zeros((2, 40, 50), np.uint8))
    write_file(tmp_path / "in/broken.png", "not an image")
    arguments = [trained_work_dir / "best.pth", tmp_path / "in", "--out", tmp_path / "out"]
    assert main(["predict", *map(str, arguments)]) == 2
    assert "broken.png cannot be read" in capsys.readouterr().err
    predictions = json.loads((tmp_path / "out/predictions.json").read_text())
    entries = [(image["file_name"], image.get("frame")) for image in predictions["images"]]
    stem = compute_pseudonym_stem(tmp_path / "in/run.dcm")
    assert entries == [(f"{stem}.dcm", 0), (f"{stem}.dcm", 1), ("a/x.JPG", None), ("b/x.JPG", None)]
    assert (
        min(annotation["score"] for annotation in predictions["annotations"])
        >= predictions["info"]["score_threshold"]
    )
    assert sorted(path.stem for path in (tmp_path / "out/pictures").iterdir()) == [
        f"{stem}_0",
        f"{stem}_1",
        "x",
        "x~2",
    ]


def test_test_command_accepts_mmdetection_flags(trained_work_dir, tmp_path):
    flags = [
        "--work-dir",
        tmp_path,
        "--out",
        tmp_path / "detections.pkl",
        "--show-dir",
        tmp_path / "visualizations",
        "--tta",
        "--local_rank",
        0,
    ]
    arguments = [trained_work_dir / "config.py", trained_work_dir / "best.pth", *flags]
    assert main(["test", *map(str, arguments)]) == 0
    assert json.loads((tmp_path / "val_scores.json").read_text())["mAP50"] > 0.5
    assert (
        pickle.loads((tmp_path / "detections.pkl").read_bytes())[6]["pred_instances"]["bboxes"].shape[1] == 4
    )
    assert len(list((tmp_path / "visualizations").glob("[!.]*"))) == 7


def test_score_selects_split_of_prediction_file(trained_work_dir, synthetic_dataset, tmp_path):
    mmtiny.predict(
        trained_work_dir / "best.pth",
        synthetic_dataset / "train",
        tmp_path,
        pictures=False,
        score_threshold=0.25,
    )
    metrics = mmtiny.score(synthetic_dataset, tmp_path / "predictions.json")
    assert metrics["split"] == "train"
    assert "filtered at score 0.25" in metrics["notes"][0]


def test_default_score_threshold_comes_from_validation(trained_work_dir, synthetic_dataset, tmp_path):
    val_threshold = json.loads((trained_work_dir / "scores.json").read_text())["score_threshold"]
    detector = mmtiny.Detector(trained_work_dir / "best.pth")
    path = synthetic_dataset / "val/val_0000.jpg"
    assert val_threshold - 0.001 < detector.score_threshold <= val_threshold
    assert mmtiny.Detector(trained_work_dir / "last.pth").score_threshold not in (0.25, None)
    all_detections = mmtiny.Detector(trained_work_dir / "best.pth", score_threshold=0).predict(path)
    assert len(all_detections) > len(detector.predict(path)) > 0
    np.testing.assert_array_equal(
        all_detections.filter_by_score(detector.score_threshold).boxes, detector.predict(path).boxes
    )


def test_grayscale_and_rgb_inputs_give_same_boxes(trained_work_dir):
    gray_pixels = np.asarray(generate_image(np.random.default_rng(5), (203, 117))[0].convert("L"))
    for weights in (trained_work_dir / "best.pth", "speck_hit_uav"):
        detector = mmtiny.Detector(weights, score_threshold=0)
        detections = detector.predict(gray_pixels)
        assert len(detections)
        np.testing.assert_allclose(
            detections.boxes, detector.predict(np.dstack([gray_pixels] * 3)).boxes, atol=1e-3
        )


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.ones((3, 40, 50), np.uint8), "has 50 bands"),
        (np.ones((1, 40, 50, 3), np.uint8), "has shape"),
        (np.ones((0, 50), np.uint8), "has shape"),
        (None, "type object"),
        ("missing.png", "missing.png cannot be read"),
        ("clip.mp4", "predict_all"),
    ],
)
def test_invalid_image_input_is_rejected(trained_work_dir, image, message):
    with pytest.raises(UserError, match=message):
        mmtiny.Detector(trained_work_dir / "best.pth").predict(image)


def test_mmdet_backend_matches_dense_backend(predictor):
    pixels = np.asarray(generate_image(np.random.default_rng(5), (203, 117))[0])
    mmdet_predictor = Predictor(MMDetBackend(predictor.backend.model, predictor.metadata))
    np.testing.assert_allclose(
        mmdet_predictor.predict_image(pixels, 0.2).boxes,
        predictor.predict_image(pixels, 0.2).boxes,
        atol=1e-3,
    )


def test_inputs_are_never_overwritten(trained_work_dir, tmp_path):
    image_path = write_image(tmp_path / "pictures/a.jpg")
    original_content = image_path.read_bytes()
    for input_path in (image_path, write_image(tmp_path / "a.jpg").parent):
        with pytest.raises(UserError, match="holds inputs"):
            mmtiny.predict(trained_work_dir / "best.pth", input_path, tmp_path)
    assert image_path.read_bytes() == original_content


def test_distributed_prediction_matches_single_process(trained_work_dir, synthetic_dataset, tmp_path):
    mmtiny.predict(trained_work_dir / "best.pth", synthetic_dataset / "val", tmp_path / "one_rank")
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=2",
        "-m",
        "mmtiny",
    ]
    subprocess.run(
        [
            *launcher,
            "predict",
            trained_work_dir / "best.pth",
            synthetic_dataset / "val",
            "--out",
            tmp_path / "two_ranks",
        ],
        check=True,
    )
    expected, actual = (
        json.loads((tmp_path / name / "predictions.json").read_text()) for name in ("one_rank", "two_ranks")
    )
    assert expected["images"] == actual["images"]
    np.testing.assert_allclose(
        *(
            [annotation["bbox"] for annotation in predictions["annotations"]]
            for predictions in (expected, actual)
        ),
        atol=0.01,
    )
    assert len(list((tmp_path / "two_ranks/pictures").iterdir())) == 7


@needs_cuda
def test_half_precision_cuda_graphs_match_cpu(predictor):
    rng = np.random.default_rng(0)
    backend = predictor.backend
    network = copy.deepcopy(backend.network).cpu()
    for _ in range(5):
        images = np.asarray(generate_image(rng, (224, 128))[0])[None].copy()
        np.testing.assert_allclose(
            backend.run_network(images, True)[1], network(torch.from_numpy(images))[1], atol=0.02
        )
    assert (1, 128, 224, 3) in backend.graphs
