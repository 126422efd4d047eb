"""Each command validates its output paths first, and replaces only its own files."""

import json

import numpy as np
import pytest
from PIL import Image

import mmtiny
from helpers import TINY_MODEL_OPTIONS, draw_boxes_image, write_dicom, write_file
from mmtiny.checkpoints.work_dir import RunRecord, WorkDirectory
from mmtiny.errors import OutputError, UserError
from mmtiny.utils.files import write_json
from mmtiny.utils.manifest import MANIFEST_NAME

BOX = (10, 10, 30, 30)


def write_dataset(root, names=("a.jpg", "b.jpg", "c.jpg"), **dicom_tags):
    root.mkdir()
    for index, name in enumerate(names):
        pixels = draw_boxes_image((100, 80), [BOX])[..., 0]
        pixels[40:] = np.random.default_rng(index).integers(0, 150, (4, 10)).repeat(10, 0).repeat(10, 1)
        if name.endswith(".dcm"):
            write_dicom(root / name, pixels, patient_id=f"P{index}", **dicom_tags)
        else:
            Image.fromarray(pixels).save(root / name)
    images = [
        {"id": index, "file_name": name, "width": 100, "height": 80} for index, name in enumerate(names)
    ]
    annotations = [
        {"id": index, "image_id": index, "category_id": 1, "bbox": [10, 10, 20, 20]}
        for index in range(len(names))
    ]
    categories = [{"id": 1, "name": "thing"}]
    write_file(root / "val.json", {"images": images, "annotations": annotations, "categories": categories})
    return root


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def dataset(tmp_path):
    return write_dataset(tmp_path / "data")


@pytest.mark.parametrize(
    ("option", "path", "message"),
    [
        ("out", "data/val.json", "val.json exists"),
        ("out", "data/a.jpg", "both an input and an output"),
        ("out", "documents", "is a directory"),
        ("show_dir", "data", "holds input images"),
        ("show_dir", "documents", "c.jpg exists"),
        ("report", "documents", "report.html exists"),
        ("report", "data/val.json", "is not a directory"),
        ("work_dir", "documents", "val_scores.json exists"),
    ],
)
def test_test_rejects_user_files_before_inference(oracle_backend, dataset, tmp_path, option, path, message):
    backend = oracle_backend()
    for name in ("c.jpg", "report.html", "val_scores.json"):
        write_file(tmp_path / "documents" / name, "user")
    snapshot = read_tree(tmp_path)
    with pytest.raises(OutputError, match=message):
        mmtiny.test("weights", dataset, overwrite=True, **{option: tmp_path / path})
    assert not backend.input_sizes
    assert read_tree(tmp_path) == snapshot


def test_test_needs_overwrite_only_for_other_inputs(oracle_backend, dataset, tmp_path):
    oracle_backend()
    directory = tmp_path / "out"
    outputs = {"show_dir": directory, "work_dir": directory, "out": directory / "detections.json"}
    for _ in range(2):
        mmtiny.test("weights", dataset, **outputs)
    other_dataset = write_dataset(tmp_path / "other", ["d.jpg"])
    for weights, data in (("weights", other_dataset), ("other_weights", dataset)):
        with pytest.raises(OutputError, match="`overwrite=True`"):
            mmtiny.test(weights, data, **outputs)
    mmtiny.test("weights", other_dataset, overwrite=True, **outputs)
    expected = {MANIFEST_NAME, "d.jpg", "detections.json", "val_scores.json"}
    assert {path.name for path in directory.iterdir()} == expected


def test_test_rejects_one_path_for_two_outputs(oracle_backend, dataset, tmp_path):
    oracle_backend()
    with pytest.raises(OutputError, match="two options"):
        mmtiny.test("weights", dataset, report=tmp_path / "out", out=tmp_path / "out/report.json")


@pytest.mark.parametrize("allow_burned_in_text", [False, True])
def test_test_outputs_hold_no_dicom_file_name(oracle_backend, tmp_path, allow_burned_in_text):
    oracle_backend()
    data = write_dataset(tmp_path / "data", ["MRN1001.dcm"], BurnedInAnnotation="YES")
    directory = tmp_path / "out"
    metrics = mmtiny.test(
        "weights",
        data,
        out=directory / "detections.json",
        show_dir=directory,
        work_dir=directory,
        allow_burned_in_text=allow_burned_in_text,
    )
    files = read_tree(directory)
    assert [path.name for path in files if b"MRN1001" in files[path] + bytes(path)] == ["sources.csv"]
    assert len(list(directory.glob("anon-*.jpg"))) == allow_burned_in_text
    assert mmtiny.score(data, directory / "detections.json")["mAP50"] == metrics["mAP50"] == 1


def test_score_report_of_other_predictions_needs_overwrite(dataset, tmp_path):
    detection = {"image_id": 0, "category_id": 1, "bbox": [10, 10, 20, 20], "score": 0.9}
    mmtiny.score(dataset, write_file(tmp_path / "first.json", [detection]), report=tmp_path / "report")
    second = write_file(tmp_path / "second.json", [])
    with pytest.raises(OutputError, match="`overwrite=True`"):
        mmtiny.score(dataset, second, report=tmp_path / "report")
    mmtiny.score(dataset, second, report=tmp_path / "report", overwrite=True)
    assert json.loads((tmp_path / "report/report.json").read_text())["mAP50"] == 0


def test_split_overwrites_only_its_own_file(synthetic_dataset, tmp_path):
    path = tmp_path / "splits.json"
    first = mmtiny.split_data(synthetic_dataset, path)
    with pytest.raises(UserError, match="`overwrite=True`"):
        mmtiny.split_data(synthetic_dataset, path, seed=1)
    assert mmtiny.split_data(synthetic_dataset, path, seed=1, overwrite=True) != first
    with pytest.raises(OutputError, match="never replaced"):
        mmtiny.split_data(synthetic_dataset, write_file(tmp_path / "user.json", {}), overwrite=True)


def test_convert_to_other_format_needs_overwrite(dataset, tmp_path):
    directory = tmp_path / "out"
    mmtiny.convert_data(dataset, directory, "voc")
    with pytest.raises(OutputError, match="`overwrite=True`"):
        mmtiny.convert_data(dataset, directory, "coco")
    mmtiny.convert_data(dataset, directory, "coco", overwrite=True)
    assert not list(directory.rglob("*.xml"))
    assert mmtiny.check_data(directory)["boxes"] == 3


def test_browse_removes_stale_images_and_rejects_other_data(dataset, tmp_path):
    directory = tmp_path / "out"
    options = {"model": "yolov8_n", "cfg_options": TINY_MODEL_OPTIONS}
    for count in (3, 1):
        mmtiny.browse_data(dataset, directory, count=count, **options)
        assert len(list(directory.rglob("*.jpg"))) == 2 * count
    flagged = write_dataset(tmp_path / "flagged", ["MRN1001.dcm"], BurnedInAnnotation="YES")
    with pytest.raises(UserError, match="`allow_burned_in_text=True`"):
        mmtiny.browse_data(flagged, directory, count=1, **options)
    with pytest.raises(OutputError, match="`overwrite=True`"):
        mmtiny.browse_data(flagged, directory, count=1, allow_burned_in_text=True, **options)
    mmtiny.browse_data(flagged, directory, count=1, allow_burned_in_text=True, overwrite=True, **options)
    assert [path.name[:5] for path in (directory / "labels").iterdir()] == ["anon-"]


@pytest.mark.parametrize("name", ["config.py", "splits.json", "run.json", "scores.json", "curves.png"])
def test_work_directory_with_user_file_is_rejected(tmp_path, name):
    write_file(tmp_path / name, "user")
    with pytest.raises(OutputError, match=name), WorkDirectory(tmp_path).acquire_lock(resume=False):
        pass


def test_work_directory_without_manifest_is_resumable(tmp_path):
    directory = WorkDirectory(tmp_path)
    directory.write_record(RunRecord(recipe=None, overrides={}, dataset={}, default_split="val"))
    for path in (directory.last_checkpoint, directory.history_file, directory.config_file):
        write_file(path, "released")
    (tmp_path / MANIFEST_NAME).unlink()
    with directory.acquire_lock(resume=True):
        write_json(directory.history_file, 1)
        with pytest.raises(OutputError, match=r"config\.py"):
            write_json(directory.config_file, 1)
    write_file(directory.history_file, "edited")
    with pytest.raises(OutputError, match=r"history\.json was modified"), directory.acquire_lock(resume=True):
        pass


@pytest.mark.parametrize("name", ["synthetic_scenes/train/train_0000.jpg", "predictions/predictions.json"])
def test_demo_rejects_user_files_before_training(tmp_path, name):
    write_file(tmp_path / name, "user")
    with pytest.raises(OutputError, match="is not empty"):
        mmtiny.demo(tmp_path, steps=1)
    assert (tmp_path / name).read_text() == "user"
    assert not (tmp_path / "run.json").exists()
