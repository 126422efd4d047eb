"""The split that each command reports, as docs/data.md, evaluation.md and comparing.md specify it."""

from dataclasses import replace
from pathlib import Path

import pytest

from helpers import build_instances, load_dataset, write_file, write_image, write_vedai
from mmtiny.data.dataset import UNSPLIT, Dataset
from mmtiny.data.options import DataOptions
from mmtiny.data.splits.splitter import ensure_train_val_splits, select_reported_split, write_splits
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import IgnoreType

COMMANDS = ("train", "test", "score", "compare", "export")
ALL_SPLITS = ("train", "val", "test")


def build_dataset(split_names, has_managed_splits=False):
    """One image with one box for each split, in a directory named after the split."""
    splits = {
        split: [ImageRecord(f"{split}/a.png", build_instances([(0, 0, 4, 4)]), split=split)]
        for split in split_names
    }
    return Dataset(Path(), None, "", ["car"], splits, has_managed_splits=has_managed_splits)


@pytest.mark.parametrize(
    ("split_names", "has_managed_splits", "recorded_split", "expected"),
    [
        # `expected` is in the order of COMMANDS.
        (ALL_SPLITS, False, None, ("val", "val", "val", "test", "val")),
        (ALL_SPLITS, True, None, ("test", "test", "val", "test", "val")),
        (ALL_SPLITS, True, "val", ("val", "val", "val", "test", "val")),
        (ALL_SPLITS, False, "test", ("test", "test", "test", "test", "val")),
        (("train", "val"), False, None, ("val",) * 5),
        (("train", "val"), True, None, ("val",) * 5),
        (("train", "val"), False, "test", ("test", "test", "val", "val", "val")),
        (("train", "test"), False, None, ("test",) * 5),
        (("train",), False, None, ("train",) * 5),
        ((UNSPLIT,), False, None, (UNSPLIT,) * 5),
    ],
)
def test_reported_split_for_each_command(split_names, has_managed_splits, recorded_split, expected):
    dataset = build_dataset(split_names, has_managed_splits)
    assert tuple(select_reported_split(dataset, command, recorded_split) for command in COMMANDS) == expected


@pytest.mark.parametrize(
    "instances", [build_instances([]), build_instances([(0, 0, 4, 4)], ignore_types=[IgnoreType.REGION])]
)
def test_compare_reports_val_if_test_has_no_boxes(instances):
    dataset = build_dataset(ALL_SPLITS)
    dataset.splits["test"] = [ImageRecord("test/a.png", instances)]
    assert select_reported_split(dataset, "compare") == "val"


@pytest.mark.parametrize("directories", [("test", "test"), ("test", "val"), ("images", "images")])
def test_score_ignores_recorded_split_without_its_own_directory(directories):
    dataset = build_dataset(("val", "test"))
    for images, directory in zip(dataset.splits.values(), directories, strict=True):
        images[0] = replace(images[0], name=f"{directory}/a.png")
    assert select_reported_split(dataset, "score", "test") == "val"


def test_score_uses_splits_of_missing_images_if_no_image_exists():
    dataset = build_dataset(("train", "test"))
    assert select_reported_split(replace(dataset, splits={}, missing_images=list(dataset)), "score") == "test"


@pytest.mark.parametrize(
    ("directories", "val_fraction", "uses_splits_file", "expected_splits", "expected"),
    [
        (("train", "val"), 0.15, False, {"train", "val"}, "val"),
        (("train", "val"), 0.15, True, {"train", "val"}, "val"),
        (ALL_SPLITS, 0.15, False, set(ALL_SPLITS), "val"),
        (ALL_SPLITS, 0.15, True, set(ALL_SPLITS), "test"),
        (("train", "test"), 0.15, False, set(ALL_SPLITS), "test"),
        (("train", "test"), 0, False, {"train", "test"}, "test"),
        (("train",), 0.15, False, set(ALL_SPLITS), "test"),
        (("val", "test"), 0.15, False, set(ALL_SPLITS), "test"),
        (("images",), 0.15, False, set(ALL_SPLITS), "test"),
        (("images",), 0, False, {"train", "test"}, "test"),
    ],
)
def test_train_reports_documented_split_for_each_layout(
    tmp_path, directories, val_fraction, uses_splits_file, expected_splits, expected
):
    for directory in directories:
        for index in range(8):
            path = write_image(tmp_path / f"data/{directory}/{index}.png", (32, 32))
            write_file(path.with_suffix(".txt"), "0 0.5 0.5 0.5 0.5")
    dataset = load_dataset(tmp_path / "data")
    splits_path = tmp_path / "splits.json"
    write_splits(splits_path, [dataset.splits])
    options = DataOptions(val_fraction=val_fraction, splits=str(splits_path) if uses_splits_file else None)
    dataset = ensure_train_val_splits(dataset, options)
    assert dataset.splits.keys() == expected_splits
    assert select_reported_split(dataset, "train") == expected


@pytest.mark.parametrize(("fold", "expected"), [(None, "val"), (1, "test")])
def test_train_reports_test_for_official_vedai_fold(tmp_path, fold, expected):
    root = write_vedai(tmp_path)
    write_file(root / "fold01.txt", "\n".join(f"{index:08d}" for index in range(8)))
    write_file(root / "fold01test.txt", "00000008\n00000009")
    dataset = ensure_train_val_splits(load_dataset(root, fold=fold), DataOptions(fold=fold))
    assert select_reported_split(dataset, "train") == expected
