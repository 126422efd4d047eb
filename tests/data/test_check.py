"""`mmtiny data check` and `mmtiny data browse`."""

import json

from PIL import Image

import mmtiny
from helpers import build_coco_dict, write_file, write_image
from mmtiny.cli.main import main


def write_dataset_with_warnings(root):
    for name in ("train/a.png", "train/S__64__0___0.png", "val/S__64__64___0.png"):
        write_image(root / name)
    Image.open(root / "train/a.png").save(root / "val/copy.bmp")
    train = {
        "a.png": [(1, 0, 0, 4, 30), (2, 10, 10, 20, 20)],
        "S__64__0___0.png": [],
        "missing.png": [(1, 1, 1, 9, 9)],
    }
    val = {"copy.bmp": [(1, 50, 40, 60, 60)], "S__64__64___0.png": []}
    for split, images in (("train", train), ("val", val)):
        write_file(root / f"{split}.json", build_coco_dict(images, {1: "car", 2: "van"}))
    return root


def test_check_reports_counts_and_warnings(tmp_path, capsys):
    assert main(["data", "check", str(write_dataset_with_warnings(tmp_path)), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["images"] == 4
    assert report["boxes"] == 3
    assert report["classes"] == ["car", "van"]
    assert report["listed_images"] == 5
    assert report["splits"]["train"]["classes"] == {"car": 1, "van": 1}
    assert report["short_sides"] == {"0 to 8 px": 1, "8 to 16 px": 0, "16 to 32 px": 1, "32 px and up": 1}
    warnings = "\n".join(report["warnings"])
    for expected in (
        "missing, omitted: 1",
        "clipped: 1",
        "train/a.png = val/copy.bmp",
        "also in train: 1",
        "no box in val: 1 (van)",
    ):
        assert expected in warnings


def test_check_measures_boxes_at_config_input_size(tmp_path):
    report = mmtiny.check_data(write_dataset_with_warnings(tmp_path), model="mmtiny::aid_yolo/vedai1024.py")
    assert report["short_sides"] == {"0 to 8 px": 0, "8 to 16 px": 0, "16 to 32 px": 1, "32 px and up": 2}


def test_check_lists_every_corrupt_file(tmp_path, capsys):
    root = write_dataset_with_warnings(tmp_path)
    (root / "train/a.png").write_bytes((root / "train/a.png").read_bytes()[:500])
    (root / "val/copy.bmp").write_text("not an image")
    assert main(["data", "check", str(root)]) == 2
    errors = capsys.readouterr().err
    assert "a.png cannot be read" in errors
    assert "copy.bmp cannot be read" in errors


def test_browse_writes_annotated_images_and_augmented_samples(synthetic_dataset, tmp_path):
    options = ["--out", str(tmp_path), "--count", "3", "--recipe", "paper"]
    assert main(["data", "browse", str(synthetic_dataset), *options]) == 0
    assert [Image.open(path).size for path in (tmp_path / "labels").iterdir()] == [(200, 120)] * 3
    assert [Image.open(path).size for path in (tmp_path / "augmented").iterdir()] == [(640, 640)] * 3
