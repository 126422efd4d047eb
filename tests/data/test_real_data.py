"""Loading published datasets. Skipped where they are not available."""

import numpy as np
import pytest

import mmtiny
from helpers import REAL_DATA_ROOT, get_boxes_by_image, load_dataset, needs_real_data
from mmtiny.errors import UserError
from mmtiny.utils.diagnostics import DiagnosticCode

pytestmark = needs_real_data


@pytest.mark.parametrize(
    ("directory", "sizes", "classes"),
    [
        ("hit_uav", {"train": 2029, "val": 290}, ["Person", "Car", "Bicycle", "OtherVehicle"]),
        ("arcade", {"train": 1000, "val": 200}, ["stenosis"]),
        ("dota", {"all": 3}, ["harbor", "large-vehicle", "ship", "small-vehicle"]),
        ("labelimg", {"all": 3}, ["Stenosis"]),
    ],
)
def test_published_datasets_have_expected_splits_and_classes(directory, sizes, classes):
    dataset = load_dataset(REAL_DATA_ROOT / directory)
    dataset.diagnostics.raise_errors()
    assert {split: len(images) for split, images in dataset.splits.items()} == sizes
    assert dataset.classes == classes


def test_dota_keeps_every_object():
    assert len(get_boxes_by_image(load_dataset(REAL_DATA_ROOT / "dota"))["images/P0706.png"]) == 536


def test_vedai_counts_match_paper():
    dataset = load_dataset(REAL_DATA_ROOT / "vedai")
    assert (dataset.listed_image_count, dataset.listed_box_count) == (1246, 3757)
    assert dataset.classes == ["car", "pickup", "camping", "truck", "other", "tractor", "boat", "van"]
    splits = [image.split for image in [*dataset, *dataset.missing_images]]
    assert (splits.count("train"), splits.count("val")) == (996, 250)


def test_vedai_combined_and_per_image_files_agree():
    per_image = load_dataset(REAL_DATA_ROOT / "vedai", labels="Annotations1024")
    assert get_boxes_by_image(per_image) == get_boxes_by_image(load_dataset(REAL_DATA_ROOT / "vedai"))
    assert len(get_boxes_by_image(per_image)) == 96
    assert per_image.diagnostics.get_count(DiagnosticCode.VEDAI_NO_CORNERS) == 2


def test_vedai_test_folds_are_disjoint():
    test_ids = []
    for fold in range(1, 11):
        dataset = load_dataset(REAL_DATA_ROOT / "vedai", fold=fold)
        test_ids += [
            image.source_id for image in [*dataset, *dataset.missing_images] if image.split == "test"
        ]
    assert len(test_ids) == len(set(test_ids)) > 1190


def test_hit_uav_annotation_sets_agree():
    horizontal = get_boxes_by_image(load_dataset(REAL_DATA_ROOT / "hit_uav/annotations/val.json"))
    assert get_boxes_by_image(load_dataset(REAL_DATA_ROOT / "hit_uav", labels="val_xml")) == horizontal
    oriented = get_boxes_by_image(load_dataset(REAL_DATA_ROOT / "hit_uav/annotations_oriented/val.json"))
    differences = [
        np.abs(np.subtract(horizontal_row[1:], oriented_row[1:])).max()
        for name in horizontal
        for horizontal_row, oriented_row in zip(horizontal[name], oriented[name], strict=True)
    ]
    assert np.median(differences) < 2


def test_check_reports_arcade_duplicates_and_leakage():
    report = mmtiny.check_data(REAL_DATA_ROOT / "arcade")
    warnings = "\n".join(report["warnings"])
    assert (report["images"], report["boxes"], report["errors"]) == (1200, 2031, [])
    assert "every box is kept: 560" in warnings
    assert "identical image in train: 1 (train/images/218.jpg = val/images/58.jpg)" in warnings
    assert "twice in a split: 3" in warnings


@pytest.mark.parametrize(("directory", "image_count"), [("dicom", 96), ("geotiff", 2)])
def test_unannotated_dataset_loads_but_training_rejects_it(directory, image_count, tmp_path):
    report = mmtiny.check_data(REAL_DATA_ROOT / directory)
    assert (report["images"], report["boxes"], report["errors"]) == (image_count, 0, [])
    with pytest.raises(UserError, match="No annotated boxes"):
        mmtiny.train("yolov8_n", REAL_DATA_ROOT / directory, tmp_path)
