"""Predictions and unlabeled images never become ground truth by accident."""

import numpy as np
import pytest

from helpers import (
    build_coco_dict,
    build_voc_xml,
    get_boxes_by_image,
    load_dataset,
    write_dicom,
    write_file,
    write_image,
)
from mmtiny.data.loading.loader import validate_has_boxes
from mmtiny.errors import UserError
from mmtiny.io.privacy import compute_pseudonym_stem
from mmtiny.utils.diagnostics import DiagnosticCode
from mmtiny.utils.manifest import ManifestEntry, append_entry, get_manifest_path, hash_name

YOLO_ROW = "0 0.5 0.5 0.2 0.25"
YOLO_BOX = (40, 30, 60, 50)
VOC_TEXT = build_voc_xml(("van", 10, 20, 30, 40, 0))
SCORED_COCO = build_coco_dict({"a.png": []}, {1: "van"}) | {
    "annotations": [{"image_id": 0, "category_id": 1, "bbox": [10, 20, 20, 20], "score": 0.5}]
}
PREDICTION_FILES = [
    ("results/voc", "results/voc/a.xml", VOC_TEXT.replace("</name>", "</name><score>0.5</score>")),
    ("results/labels", "results/labels/a.txt", "0 0.2 0.375 0.2 0.25 0.5"),
    ("results/dota", "results/dota/a.txt", "10 20 30 20 30 40 10 40 van 0.5"),
    ("results/found.json", "results/found.json", SCORED_COCO),
    ("runs/detect/predict2/labels", "runs/detect/predict2/labels/a.txt", "0 0.2 0.375 0.2 0.25"),
]


def record_outputs(directory, *names, is_prediction):
    for name in names:
        entry = ManifestEntry(".", hash_name(name), "", is_prediction=is_prediction)
        append_entry(get_manifest_path(directory), entry)


def write_multi_frame_dicom(path):
    return write_dicom(path, np.zeros((3, 80, 100), np.uint8))


@pytest.mark.parametrize(
    ("labels", "name", "content"), PREDICTION_FILES, ids=[row[0] for row in PREDICTION_FILES]
)
def test_predictions_are_ground_truth_only_if_labels_names_them(tmp_path, labels, name, content):
    write_image(tmp_path / "images/a.png")
    write_file(write_file(tmp_path / name, content).with_name("classes.txt"), "van")
    with pytest.raises(UserError, match=f'`labels="{labels}"`'):
        load_dataset(tmp_path)
    write_file(tmp_path / "labels/a.txt", YOLO_ROW)
    write_file(tmp_path / "data.yaml", "names: [car]")
    assert get_boxes_by_image(load_dataset(tmp_path)) == {"images/a.png": [("car", *YOLO_BOX)]}
    assert get_boxes_by_image(load_dataset(tmp_path, labels=labels)) == {
        "images/a.png": [("van", 10, 20, 30, 40)]
    }


def test_scored_file_as_dataset_path_is_rejected(tmp_path):
    write_image(tmp_path / "a.png")
    with pytest.raises(UserError, match=r'`labels="predictions\.json"`'):
        load_dataset(write_file(tmp_path / "predictions.json", SCORED_COCO))


def test_score_of_one_is_ground_truth(tmp_path):
    write_image(tmp_path / "a.png")
    write_file(tmp_path / "a.xml", VOC_TEXT.replace("</name>", "</name><score>1.00</score>"))
    assert load_dataset(tmp_path).classes == ["van"]


def test_manifest_identifies_predictions_without_scores(tmp_path):
    for name in ("images/a.png", "results/a.png"):
        write_image(tmp_path / name)
    write_file(tmp_path / "results/a.xml", VOC_TEXT)
    record_outputs(tmp_path / "results", "a.png", "a.xml", is_prediction=True)
    dataset = load_dataset(tmp_path)
    assert get_boxes_by_image(dataset) == {"images/a.png": []}
    with pytest.raises(UserError, match=r"only predictions.*`labels`"):
        validate_has_boxes(dataset, "all")
    assert get_boxes_by_image(load_dataset(tmp_path, labels="results")) == {
        "images/a.png": [("van", 10, 20, 30, 40)]
    }


def test_pseudonymized_predictions_match_their_frames(tmp_path):
    stem = compute_pseudonym_stem(write_multi_frame_dicom(tmp_path / "study/run.dcm"))
    write_file(tmp_path / f"results/yolo/{stem}_2.txt", f"{YOLO_ROW} 0.5")
    assert get_boxes_by_image(load_dataset(tmp_path, labels="results/yolo")) == {
        "study/run.dcm#2": [("0", *YOLO_BOX)]
    }


@pytest.mark.parametrize(
    ("suffix", "positive", "negative"), [("xml", VOC_TEXT, build_voc_xml()), ("txt", YOLO_ROW, "")]
)
def test_only_an_empty_annotation_file_makes_all_frames_negatives(tmp_path, suffix, positive, negative):
    for stem in ("abnormal", "normal", "unread"):
        write_multi_frame_dicom(tmp_path / f"{stem}.dcm")
    write_file(tmp_path / f"abnormal_1.{suffix}", positive)
    write_file(tmp_path / f"normal.{suffix}", negative)
    dataset = load_dataset(tmp_path)
    dataset.diagnostics.raise_errors()
    assert {image.name: len(image.objects) for image in dataset} == {
        "abnormal.dcm#1": 1,
        "normal.dcm#0": 0,
        "normal.dcm#1": 0,
        "normal.dcm#2": 0,
    }
    write_file(tmp_path / f"normal#1.{suffix}", positive)
    with pytest.raises(UserError, match=r"normal\.dcm#1 is annotated both"):
        load_dataset(tmp_path)


def test_underscore_index_is_not_a_frame_of_single_frame_image(tmp_path):
    write_image(tmp_path / "scan.png")
    write_file(tmp_path / "scan.xml", VOC_TEXT)
    write_file(tmp_path / "scan_0.xml", VOC_TEXT)
    assert list(get_boxes_by_image(load_dataset(tmp_path))) == ["scan.png"]


def test_split_list_names_a_frame_with_an_underscore(tmp_path):
    write_multi_frame_dicom(tmp_path / "run.dcm")
    write_file(tmp_path / "run_2.xml", VOC_TEXT)
    write_file(tmp_path / "val.txt", "run_2")
    assert [image.name for image in load_dataset(tmp_path).splits["val"]] == ["run.dcm#2"]


def test_unlabeled_frames_of_a_sparsely_labeled_sequence_are_omitted(tmp_path):
    for stem in ("run_0", "run_1", "run_2", "background_0"):
        write_image(tmp_path / f"{stem}.png")
    write_file(tmp_path / "run_1.txt", YOLO_ROW)
    assert get_boxes_by_image(load_dataset(tmp_path)) == {
        "run_1.png": [("0", *YOLO_BOX)],
        "background_0.png": [],
    }
    record_outputs(tmp_path, "background_0.png", is_prediction=False)
    assert list(get_boxes_by_image(load_dataset(tmp_path))) == ["run_1.png"]


@pytest.mark.parametrize(
    ("stems", "message"),
    [
        (["a1", "b2", "gt_C03"], r"gt_C03\.txt matches no image, and c3\.png"),
        (["a1", "x", "y"], r"2 annotation files match no image, such as x\.txt"),
    ],
)
def test_misnamed_annotation_files_are_rejected(tmp_path, stems, message):
    for image_stem, stem in zip(("a1", "b2", "c3"), stems, strict=True):
        write_image(tmp_path / f"{image_stem}.png")
        write_file(tmp_path / f"{stem}.txt", YOLO_ROW)
    with pytest.raises(UserError, match=message):
        load_dataset(tmp_path)


def test_unannotated_image_is_omitted_if_an_annotation_file_is_unmatched(tmp_path):
    for image_stem, stem in zip("abc", "abx", strict=True):
        write_image(tmp_path / f"{image_stem}.png")
        write_file(tmp_path / f"{stem}.txt", YOLO_ROW)
    dataset = load_dataset(tmp_path)
    assert list(get_boxes_by_image(dataset)) == ["a.png", "b.png"]
    assert dataset.diagnostics.get_count(DiagnosticCode.UNANNOTATED_IMAGE_OMITTED) == 1
