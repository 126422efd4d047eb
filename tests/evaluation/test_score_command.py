import re
import shutil

import pytest

import mmtiny
from helpers import build_coco_dict, write_file, write_image
from mmtiny.cli.main import main
from mmtiny.errors import UserError

CAR_XYWH = [10, 10, 20, 20]
VAN_XYWH = [40, 40, 30, 30]
ANNOTATIONS = {"a.png": [(5, *CAR_XYWH)], "b.png": [(0, *VAN_XYWH)]}


@pytest.fixture
def dataset_root(tmp_path):
    for name in ANNOTATIONS:
        write_image(tmp_path / "data/val" / name)
    write_file(tmp_path / "data/annotations/val.json", build_coco_dict(ANNOTATIONS, {5: "car", 0: "van"}))
    return tmp_path / "data"


def build_result(image_id=0, category_id=5, bbox=CAR_XYWH, score=0.9):
    return {"image_id": image_id, "category_id": category_id, "bbox": bbox, "score": score}


def get_ap_by_class(metrics):
    return {name: class_metrics["AP"] for name, class_metrics in metrics["classes"].items()}


@pytest.mark.parametrize("has_image_files", [True, False])
def test_results_list_is_matched_by_dataset_ids(dataset_root, tmp_path, has_image_files):
    if not has_image_files:
        shutil.rmtree(dataset_root / "val")
    metrics = mmtiny.score(dataset_root, write_file(tmp_path / "results.json", [build_result()]))
    assert get_ap_by_class(metrics) == pytest.approx({"car": 1, "van": 0})
    assert metrics["images"] == 2
    assert "scored as false negatives: 1" in metrics["notes"][0]


def test_results_list_prefers_file_name_to_image_id(dataset_root, tmp_path):
    results = [
        build_result(1) | {"file_name": "a.png"},
        build_result(0, 0, VAN_XYWH) | {"file_name": "b.png"},
    ]
    results_file = write_file(tmp_path / "results.json", results)
    assert mmtiny.score(dataset_root, results_file)["mAP"] == pytest.approx(1)


def test_coco_dataset_file_is_matched_by_names(dataset_root, tmp_path):
    coco = build_coco_dict(
        {"b.png": [(5, *VAN_XYWH)], "elsewhere/a.png": [(0, *CAR_XYWH)]}, {0: "Car", 5: "van"}
    )
    coco["annotations"] = [annotation | {"score": 0.5} for annotation in coco["annotations"]]
    predictions = write_file(tmp_path / "predictions.json", coco)
    assert mmtiny.score(dataset_root, predictions)["mAP"] == pytest.approx(1)


def test_empty_results_list_gives_zero_ap(dataset_root, tmp_path):
    assert mmtiny.score(dataset_root, write_file(tmp_path / "results.json", []))["mAP50"] == 0


def test_empty_ultralytics_directory_gives_zero_ap(dataset_root, tmp_path):
    (tmp_path / "predictions/labels").mkdir(parents=True)
    assert mmtiny.score(dataset_root, tmp_path / "predictions")["mAP"] == 0


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (build_result(image_id=7), "image_id 7"),
        (build_result(category_id=9), "category_id 9"),
        (build_result(category_id=1, bbox=VAN_XYWH), "category_id 1"),
        (build_result(score=None), "needs a score"),
        (build_result(bbox=[1, 2, 3]), "needs a score and"),
    ],
)
def test_invalid_result_is_rejected(dataset_root, tmp_path, result, message):
    with pytest.raises(UserError, match=message):
        mmtiny.score(dataset_root, write_file(tmp_path / "results.json", [result]))


@pytest.mark.parametrize(
    ("files", "expected_van_ap"),
    [
        ({"a.txt": "1 0.2 0.25 0.2 0.25 0.9"}, 0),
        ({"labels/A.TXT": "class;x;y;w;h;score\r\n\r\n1;0,2;0,25;0,2;0,25;0,9\r\n", "labels/b.txt": ""}, 0),
        (
            {
                "a.txt": "0 0.2 0.25 0.2 0.25 0.9",
                "b.txt": "1 0.55 0.6875 0.3 0.375 1",
                "classes.txt": "Car\nvan",
            },
            1,
        ),
    ],
)
def test_yolo_text_is_matched_by_class_names_or_reported_ids(dataset_root, tmp_path, files, expected_van_ap):
    for name, text in files.items():
        write_file(tmp_path / "predictions" / name, text)
    metrics = mmtiny.score(dataset_root, tmp_path / "predictions")
    assert get_ap_by_class(metrics) == pytest.approx({"car": 1, "van": expected_van_ap})
    reports_numbering = any("0 van, 1 car" in line for line in metrics["notes"])
    assert reports_numbering == ("classes.txt" not in files)


def test_yolo_class_ids_include_classes_without_boxes(tmp_path):
    write_image(tmp_path / "data/images/val/a.png")
    write_file(tmp_path / "data/labels/val/a.txt", "2 0.5 0.5 0.2 0.2")
    write_file(tmp_path / "data/classes.txt", "unused\nDontCare\ncar")
    write_file(tmp_path / "predictions/a.txt", "2 0.5 0.5 0.2 0.2 0.5\n0 0.5 0.5 0.2 0.2 0.9")
    assert mmtiny.score(tmp_path / "data", tmp_path / "predictions")["mAP"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "1 0.2 0.25 0.2 0.25", "line 1: 5 values.*save_conf"),
        ("a.txt", "1 20 20 20 20 0.9", "not normalized"),
        ("a.txt", "1 0.2 0.25 0.2 0.25 7", "the score is 7"),
        ("a.txt", "2 0.2 0.25 0.2 0.25 0.9", "class 2"),
        ("c.txt", "1 0.2 0.25 0.2 0.25 0.9", "predictions for c"),
        ("a.md", "", "no YOLO text"),
    ],
)
def test_invalid_yolo_text_is_rejected(dataset_root, tmp_path, name, text, message):
    write_file(tmp_path / "predictions" / name, text)
    with pytest.raises(UserError, match=message):
        mmtiny.score(dataset_root, tmp_path / "predictions")


def test_froc_counts_negative_images_and_patients(tmp_path):
    """Four patients have two images each, and the first two have one lesion in each image."""
    annotations = {
        f"p{patient}_{view}.png": [(1, *CAR_XYWH)] if patient < 2 else []
        for patient in range(4)
        for view in "ab"
    }
    for name in annotations:
        write_image(tmp_path / "data/val" / name)
    write_file(tmp_path / "data/val.json", build_coco_dict(annotations))
    true_positives = [(0, CAR_XYWH, 0.9), (1, CAR_XYWH, 0.7), (2, CAR_XYWH, 0.4)]
    false_positives = [(4, CAR_XYWH, 0.8), (6, CAR_XYWH, 0.7), (0, VAN_XYWH, 0.6), (7, CAR_XYWH, 0.5)]
    results = [
        build_result(image_id, 1, box, score) for image_id, box, score in true_positives + false_positives
    ]
    results_file = write_file(tmp_path / "results.json", results)

    metrics = mmtiny.score(tmp_path / "data", results_file, group_by=r"p\d", bootstrap=200)
    froc = metrics["froc"]
    assert (froc["false_alarms"], froc["sensitivity"]) == ([0, 2, 4], [0.25, 0.5, 0.75])
    assert list(froc["per_image"]["sensitivity"].values()) == [0.25, 0.5, 0.75, 0.75, 0.75, 0.75, 0.75]
    assert list(froc["per_patient"]["sensitivity"].values()) == [0.25, 0.25, 0.5, 0.75, 0.75, 0.75, 0.75]
    assert (froc["per_image"]["cases"], froc["per_image"]["negatives"]) == (8, 4)
    assert (froc["per_patient"]["cases"], froc["per_patient"]["negatives"]) == (4, 2)
    assert metrics["intervals"]["groups"] == 4
    assert metrics["intervals"]["froc"]["per_patient"]["8"] == [0.5, 1]
    assert "per_patient" not in mmtiny.score(tmp_path / "data", results_file)["froc"]


def test_report_is_self_contained_and_escapes_names(dataset_root, tmp_path, capsys):
    write_file(
        dataset_root / "annotations/val.json", build_coco_dict(ANNOTATIONS, {5: "car", 0: "<script>$x^$_车"})
    )
    results_file = write_file(tmp_path / "results.json", [build_result(), build_result(1, score=0.95)])
    options = ["--report", str(tmp_path / "out"), "--bootstrap", "--froc", "--score-threshold", "0.5"]
    assert main(["score", str(dataset_root), str(results_file), *options]) == 0
    assert "1000 bootstrap samples of 2 images" in capsys.readouterr().out
    html = (tmp_path / "out/report.html").read_text("utf-8")
    assert "<script" not in html
    assert "&lt;script&gt;$x^$_车, score 0.00, in val/b.png" in html
    assert "car, score 0.95, in val/b.png" in html
    assert [url[:11] for url in re.findall(r'src="(.*?)"', html)] == ["data:image/"] * 4


def test_image_without_group_is_an_error_only_with_bootstrap(dataset_root, tmp_path):
    write_file(dataset_root / "groups.csv", "image,patient\na.png,P1")
    results_file = write_file(tmp_path / "results.json", [build_result()])
    assert "per_patient" not in mmtiny.score(dataset_root, results_file)["froc"]
    with pytest.raises(UserError, match=r"no group for val/b\.png"):
        mmtiny.score(dataset_root, results_file, bootstrap=100)
