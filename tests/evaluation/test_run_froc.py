"""FROC over whole DICOM runs, and the privacy of their report."""

from types import SimpleNamespace

import numpy as np
import pytest

import mmtiny
from helpers import build_instances, write_dicom, write_file
from mmtiny.data.loading.loader import read_dataset
from mmtiny.data.options import DataOptions
from mmtiny.errors import UserError
from mmtiny.evaluation import tables
from mmtiny.evaluation.dicom_runs import predict_unlabeled_frames
from mmtiny.evaluation.evaluator import EvaluationOptions, Evaluator
from mmtiny.io.privacy import compute_pseudonym_stem
from mmtiny.metrics.protocols import DEFAULT_PROTOCOL

LESION_BOX = [10, 10, 20, 20]
BACKGROUND_BOX = [60, 50, 20, 20]


def build_frame_annotations(rows):
    """`rows` are (file name, frame, xywh box, score or None)."""
    frames = list(dict.fromkeys(row[:2] for row in rows))
    return {
        "images": [
            {"id": index, "file_name": name, "frame": frame} for index, (name, frame) in enumerate(frames)
        ],
        "categories": [{"id": 1, "name": "stenosis"}],
        "annotations": [
            {"image_id": frames.index((name, frame)), "category_id": 1, "bbox": box}
            | ({"score": score} if score else {})
            for name, frame, box, score in rows
        ],
    }


@pytest.fixture
def dataset_root(tmp_path):
    """Two patients with a run of four frames and one lesion each. The first is labeled in two frames."""
    for index, name in enumerate(("smith", "jones")):
        pixels = np.random.default_rng(index).integers(0, 255, (4, 80, 100), np.uint8)
        write_dicom(tmp_path / f"data/val/{name}.dcm", pixels, patient_id=name, BurnedInAnnotation="YES")
    rows = [
        ("smith.dcm", 1, LESION_BOX, None),
        ("smith.dcm", 2, LESION_BOX, None),
        ("jones.dcm", 1, LESION_BOX, None),
    ]
    write_file(tmp_path / "data/val.json", build_frame_annotations(rows))
    return tmp_path / "data"


def test_froc_counts_tracks_and_lesions_once_per_run(dataset_root, tmp_path):
    """By score: a lesion, a false positive in two frames, and a lesion detected only in an unlabeled frame."""
    rows = [
        ("smith.dcm", 0, LESION_BOX, 0.9),
        ("smith.dcm", 1, LESION_BOX, 0.3),
        ("smith.dcm", 0, BACKGROUND_BOX, 0.8),
        ("smith.dcm", 3, BACKGROUND_BOX, 0.7),
        ("jones.dcm", 2, LESION_BOX, 0.6),
    ]
    metrics = mmtiny.score(
        dataset_root, write_file(tmp_path / "predictions.json", build_frame_annotations(rows)), bootstrap=100
    )
    froc = metrics["froc"]
    assert (froc["score"], froc["sensitivity"], froc["false_alarms"]) == ([0.9, 0.6], [0.5, 1], [0, 1])
    assert list(froc["per_patient"]["sensitivity"].values()) == [0.5, 0.5, 1, 1, 1, 1, 1]
    assert tables.build_froc_table(metrics)[0][1] == "sensitivity per run (2, 0 negative)"
    assert metrics["intervals"]["froc"]["per_patient"]["8"] == [1, 1]
    # AP uses the three labeled frames only.
    assert (metrics["images"], metrics["mAP50"]) == pytest.approx((3, 34 / 101))


def test_yolo_text_with_pseudonyms_is_matched_to_runs(dataset_root, tmp_path):
    stem = compute_pseudonym_stem(dataset_root / "val/jones.dcm")
    predictions = write_file(tmp_path / f"yolo/{stem}_3.txt", "0 0.2 0.25 0.2 0.25 0.9").parent
    assert mmtiny.score(dataset_root, predictions)["froc"]["sensitivity"] == [0.5]


def test_frame_outside_the_run_is_rejected(dataset_root, tmp_path):
    annotations = build_frame_annotations([("jones.dcm", 4, LESION_BOX, 0.9)])
    with pytest.raises(UserError, match="frames 0 to 3"):
        mmtiny.score(dataset_root, write_file(tmp_path / "predictions.json", annotations))


def test_unlabeled_frames_are_predicted(dataset_root):
    def predict_records(images):
        return (
            SimpleNamespace(objects=build_instances([LESION_BOX], scores=[image.frame / 10]))
            for image in images
        )

    images = read_dataset(DataOptions(root=str(dataset_root))).get_split("val")
    frames = predict_unlabeled_frames(SimpleNamespace(predict_records=predict_records), images)
    assert sorted((image.name, *image.objects.scores) for image in frames) == [
        (f"val/{name}.dcm#{frame}", pytest.approx(frame / 10))
        for name, frame in (("jones", 0), ("jones", 2), ("jones", 3), ("smith", 0), ("smith", 3))
    ]
    assert [image.objects.scores for image in images] == [None] * 3


def test_precision_and_recall_at_predict_threshold(dataset_root):
    dataset = read_dataset(DataOptions(root=str(dataset_root)))
    boxes = [[10, 10, 30, 30], [60, 50, 80, 70]]
    detections = [build_instances(boxes, scores=scores) for scores in ([0.9, 0.6], [0.4, 0.2], [0.3, 0.1])]
    options = EvaluationOptions(DEFAULT_PROTOCOL)
    images = dataset.get_split("val")
    evaluator = Evaluator(dataset, images, detections, oriented=False, options=options, predict_threshold=0.5)
    metrics = evaluator.compute_metrics(split="val")
    operating_point = metrics["at_predict_threshold"]
    assert (metrics["precision"], metrics["recall"]) == (0.75, 1)
    assert (operating_point["precision"], operating_point["recall"]) == pytest.approx((1 / 2, 1 / 3))
    assert (
        "At score 0.500, which predict uses, precision is 0.500 and recall is 0.333."
        in tables.build_summary_lines(metrics)
    )


def test_report_omits_file_names_and_burned_in_text(dataset_root, tmp_path):
    predictions = write_file(
        tmp_path / "predictions.json", build_frame_annotations([("smith.dcm", 1, BACKGROUND_BOX, 0.9)])
    )
    mmtiny.score(dataset_root, predictions, report=tmp_path / "report")
    html, metrics, sources = (
        (tmp_path / "report" / name).read_text("utf-8")
        for name in ("report.html", "report.json", "sources.csv")
    )
    assert ["jones.dcm" in text for text in (html, metrics, sources)] == [False, False, True]
    assert html.count("None to show") == 2
