"""Splitting datasets by group, and cross-validation folds."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mmtiny
from helpers import build_coco_dict, load_dataset, write_dicom, write_file, write_image
from mmtiny.data.options import DataOptions
from mmtiny.data.splits.grouping import merge_connected_groups
from mmtiny.data.splits.partition import partition_groups
from mmtiny.data.splits.splitter import DEFAULT_FRACTIONS, ensure_train_val_splits, select_reported_split
from mmtiny.errors import UserError
from mmtiny.io.privacy import SOURCES_FILE, read_sources


def write_yolo_dataset(root, stems):
    for stem in stems:
        write_image(root / f"{stem}.png", (8, 8))
        write_file(root / f"{stem}.txt", "0 0.5 0.5 0.5 0.5")
    return root


def count_splits_per_group(fold, get_group=lambda name: name[0]):
    splits_by_group = defaultdict(set)
    for split, names in fold.items():
        for name in names:
            splits_by_group[get_group(name)].add(split)
    return [len(splits) for splits in splits_by_group.values()]


def get_split_sizes(splits):
    return {split: len(images) for split, images in splits.items()}


@given(st.lists(st.integers(1, 50), min_size=3, max_size=40), st.integers(0, 9))
def test_partition_is_order_independent_and_near_target_fractions(sizes, seed):
    group_sizes = {str(index): size for index, size in enumerate(sizes)}
    split_by_group = partition_groups(group_sizes, DEFAULT_FRACTIONS, seed)
    assert split_by_group == partition_groups(dict(reversed(group_sizes.items())), DEFAULT_FRACTIONS, seed)
    for split, fraction in DEFAULT_FRACTIONS.items():
        split_size = sum(size for group, size in group_sizes.items() if split_by_group[group] == split)
        assert 0 < split_size <= fraction * sum(sizes) + 2 * max(sizes)


def test_groups_that_share_a_key_are_merged():
    keys = merge_connected_groups(["a", "a", "b", "b", "c"], ["1", "2", "2", "3", "4"])
    assert keys == ["a", "a", "a", "a", "c"]


def test_unsplit_dataset_gets_three_seeded_splits(tmp_path):
    root = write_yolo_dataset(tmp_path / "data", range(40))
    original_files = sorted(root.iterdir())
    fold, same_seed_fold, other_seed_fold = (
        mmtiny.split_data(root, tmp_path / f"{index}.json", seed=seed)[0]
        for index, seed in enumerate((0, 0, 1))
    )
    assert get_split_sizes(fold) == {"train": 28, "val": 6, "test": 6}
    assert fold == same_seed_fold != other_seed_fold
    dataset = ensure_train_val_splits(load_dataset(root), DataOptions())
    assert [image.name for image in dataset.splits["test"]] == fold["test"]
    assert select_reported_split(dataset, "train") == "test"
    assert sorted(root.iterdir()) == original_files


def test_folds_test_each_image_once(tmp_path):
    root = write_yolo_dataset(tmp_path / "data", range(20))
    folds = mmtiny.split_data(root, tmp_path / "folds.json", folds=5)
    all_names = sorted(f"{stem}.png" for stem in range(20))
    assert sorted(name for fold in folds for name in fold["test"]) == all_names
    for fold in folds:
        assert sorted(fold["train"] + fold["val"] + fold["test"]) == all_names
    options = DataOptions(splits=str(tmp_path / "folds.json"), fold=3)
    dataset = ensure_train_val_splits(load_dataset(root), options)
    assert [image.name for image in dataset.splits["val"]] == folds[2]["val"]
    with pytest.raises(UserError, match="folds 1 to 5"):
        ensure_train_val_splits(load_dataset(root), DataOptions(splits=options.splits))


@pytest.mark.parametrize(
    ("pattern", "group_by"),
    [
        ("{}__1024__{}___0", None),
        ("{}_jpg.rf.a{}f", None),
        ("{}_tile_{}", None),
        ("{}_x{}_y0", None),
        ("{}-frame{}", r"^(\w)-"),
        ("{}/{}", "folder"),
        ("{}{}", "table"),
    ],
)
def test_each_group_is_in_one_split(tmp_path, pattern, group_by):
    stems = [pattern.format(group, index) for group in "ABCDEF" for index in range(4)]
    if group_by == "table":
        rows = "".join(f"{stem}.png;{stem[0]}\r\n" for stem in stems)
        group_by = write_file(tmp_path / "patients.csv", f"Export, 2024\r\n\r\nImage;Patient\r\n{rows}")
    root = write_yolo_dataset(tmp_path / "data", stems)
    (fold,) = mmtiny.split_data(root, tmp_path / "splits.json", group_by=group_by)
    assert count_splits_per_group(fold) == [1] * 6
    assert len(fold) == 3


def test_each_dicom_patient_is_in_one_split_before_and_after_conversion(tmp_path):
    rng = np.random.default_rng(0)
    annotations = {}
    for index in range(10):
        pixels = rng.integers(256, size=(2, 80, 100), dtype=np.uint8)
        write_dicom(tmp_path / f"data/{index}.dcm", pixels, patient_id=f"P{index % 5}")
        annotations |= {f"{index}.dcm#{frame}": [(1, 1, 2, 3, 4)] for frame in range(2)}
    write_file(tmp_path / "data/labels.json", build_coco_dict(annotations))
    (fold,) = mmtiny.split_data(tmp_path / "data", tmp_path / "data.json")
    assert count_splits_per_group(fold, lambda name: int(name[0]) % 5) == [1] * 5

    mmtiny.convert_data(tmp_path / "data", tmp_path / "png", "yolo")
    source_paths = read_sources(tmp_path / "png" / SOURCES_FILE)

    def get_patient(name):
        pseudonym = Path(name).stem.rpartition("_")[0]
        return int(Path(source_paths[pseudonym]).stem) % 5

    (fold,) = mmtiny.split_data(tmp_path / "png", tmp_path / "png.json")
    assert count_splits_per_group(fold, get_patient) == [1] * 5
    assert not any(b"Secret" in path.read_bytes() for path in (tmp_path / "png").rglob("*.*"))


def test_identical_files_are_in_one_split(tmp_path):
    stems = [f"{group}{index}" for group in "ABCDEF" for index in range(3)]
    root = write_yolo_dataset(tmp_path / "data", stems)
    for path in root.glob("*.png"):
        path.write_bytes((root / f"{path.name[0]}0.png").read_bytes())
    (fold,) = mmtiny.split_data(root, tmp_path / "splits.json")
    assert count_splits_per_group(fold) == [1] * 6


def test_missing_val_is_split_from_train_and_test_is_kept(tmp_path):
    root = write_yolo_dataset(tmp_path, ["test/a", *(f"train/{index}" for index in range(20))])
    dataset = ensure_train_val_splits(load_dataset(root), DataOptions())
    assert get_split_sizes(dataset.splits) == {"train": 17, "val": 3, "test": 1}
    assert select_reported_split(dataset, "train") == "test"
    assert not any("omitted" in line for line in dataset.diagnostics.format_lines())


def test_split_rejects_single_group_invalid_grouping_and_output_inside_dataset(tmp_path):
    root = write_yolo_dataset(tmp_path / "data", [f"A__1024__{left}___0" for left in range(9)])
    with pytest.raises(UserError, match="1 independent group"):
        mmtiny.split_data(root, tmp_path / "splits.json")
    with pytest.raises(UserError, match="finds no group for"):
        mmtiny.split_data(root, tmp_path / "splits.json", group_by="patient")
    with pytest.raises(UserError, match="never written to"):
        mmtiny.split_data(root, root / "splits.json")


@pytest.mark.parametrize("pattern", ["{}/frame_{:03d}", "{}_002_5_{:04d}"])
def test_numbered_sequences_are_groups_unless_they_are_classes(tmp_path, pattern):
    stems = [pattern.format(sequence, frame) for sequence in range(8) for frame in range(6)]
    root = write_yolo_dataset(tmp_path / "data", stems)
    (fold,) = mmtiny.split_data(root, tmp_path / "sequences.json")
    assert count_splits_per_group(fold) == [1] * 8
    for path in root.rglob("*.txt"):
        path.write_text(f"{path.relative_to(root).as_posix()[0]} 0.5 0.5 0.5 0.5")
    (fold,) = mmtiny.split_data(root, tmp_path / "classes.json")
    assert {name[0] for name in fold["train"]} == set("01234567")


@pytest.mark.parametrize(
    "row_format", ["{patient},{image}", ",{image},,{patient},", "{image}\t63\t{patient}"]
)
def test_group_table_is_read_in_any_column_order(tmp_path, row_format):
    header = row_format.format(image="File", patient="Patient ID")
    rows = [row_format.format(image=index, patient=index // 4) for index in range(24)]
    write_file(tmp_path / "data/groups.csv", "\n".join([header, *rows]))
    (fold,) = mmtiny.split_data(write_yolo_dataset(tmp_path / "data", range(24)), tmp_path / "splits.json")
    assert count_splits_per_group(fold, lambda name: int(Path(name).stem) // 4) == [1] * 6
