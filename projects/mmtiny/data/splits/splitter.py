"""Creating, storing and applying dataset splits, and selecting the split whose metrics are reported."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Literal

import msgspec

from mmtiny.data.dataset import UNSPLIT, Dataset, count_boxes
from mmtiny.data.layout.naming import infer_split_from_path
from mmtiny.data.options import DataOptions
from mmtiny.data.splits.grouping import (
    OVERRIDING_GROUPINGS,
    Evidence,
    collect_evidence,
    compute_file_hashes,
    infer_group_keys,
    merge_connected_groups,
    merge_evidence,
)
from mmtiny.data.splits.near_duplicates import cluster_hashes
from mmtiny.data.splits.partition import partition_groups
from mmtiny.data.splits.perceptual_hash import compute_perceptual_hashes
from mmtiny.errors import UserError, format_truncated_list, validate_format_version
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.diagnostics import DiagnosticCode
from mmtiny.utils.files import read_json, write_json

type Splits = dict[str, list[ImageRecord]]
type ReportingCommand = Literal["train", "test", "score", "compare", "export"]

DEFAULT_FRACTIONS = {"train": 0.7, "val": 0.15, "test": 0.15}
SPLITS_FILE_VERSION = 1


class SplitsFile(msgspec.Struct):
    """The content of a splits file. `folds` has the image names of each split, for each fold."""

    format: str
    version: int
    folds: list[dict[str, list[str]]]


def select_reported_split(
    dataset: Dataset, command: ReportingCommand, recorded_split: str | None = None
) -> str:
    """Return the split whose metrics `command` reports if the user requests none.

    - `train` and `test`: `recorded_split`, or else test if `dataset.has_managed_splits`.
    - `score`: `recorded_split`, if exactly that split is stored in a directory of that name.
    - `compare`: test, if it has boxes.
    - `export`, and any command whose rule does not apply: the first of val, test and train, or else `UNSPLIT`.

    Args:
        recorded_split: The `default_split` of a run's record or, for `score`, the split that `predict` inferred
            from its input directory.
    """
    match command:
        case "train" | "test" if recorded_split:
            return recorded_split
        case "train" | "test" if dataset.has_managed_splits and "test" in dataset.splits:
            return "test"
        case "score" if recorded_split and _is_stored_in_own_directory(dataset, recorded_split):
            return recorded_split
        case "compare" if count_boxes(dataset.splits.get("test", []), 1).any():
            return "test"
    # `score` also accepts annotations without any image file.
    split_names = dataset.splits or {image.split for image in dataset.missing_images}
    return next((name for name in ("val", "test", "train") if name in split_names), UNSPLIT)


def _is_stored_in_own_directory(dataset: Dataset, split: str) -> bool:
    """Return whether `split`, and no other split, is in a directory named after `split`."""
    matching_splits = [
        name
        for name, images in dataset.splits.items()
        if images and infer_split_from_path(images[0].name.split("/")[:-1]) == split
    ]
    return matching_splits == [split]


def compute_groups(dataset: Dataset, images: Sequence[ImageRecord], min_groups: int) -> list[str]:
    """Return a group key for each image: the union of all evidence, including the pixels.

    With a `group_by`, other evidence that would leave fewer than `min_groups` groups is skipped.
    """
    keys = merge_connected_groups(infer_group_keys(images, dataset.group_by), compute_file_hashes(images))
    evidence = collect_evidence(images, dataset.group_by, dataset.root)
    if dataset.group_by not in OVERRIDING_GROUPINGS:
        clusters = cluster_hashes(compute_perceptual_hashes(images))
        evidence.append(Evidence("near-duplicate", [str(cluster) for cluster in clusters]))
    return merge_evidence(keys, evidence, min_groups if dataset.group_by else 0)


def split_by_group(
    dataset: Dataset, split: str, fractions: Mapping[str, float], seed: int, min_groups: int
) -> Splits:
    """Divide the images of `split` so that each group is in one new split. Empty splits are omitted."""
    images = list({image.name: image for image in dataset.get_split(split)}.values())
    # The keys seed the partition, so the prefix is part of every existing seeded split.
    group_keys = [f"0:{key}" for key in compute_groups(dataset, images, min_groups)]
    group_sizes = Counter(group_keys)
    if len(group_sizes) < min_groups:
        raise UserError(
            f"The {len(images)} images form {len(group_sizes)} independent group(s) of one patient, video, "
            f"source image or set of near-duplicates, but a split without data leakage requires {min_groups}. "
            'Add data, or set `group_by="study"` or `group_by="image"`.'
        )
    if len(group_sizes) < len(images):
        dataset.diagnostics.add(DiagnosticCode.SPLIT_BY_GROUP, count=len(group_sizes))
    elif dataset.group_by is None:
        dataset.diagnostics.add(DiagnosticCode.SPLIT_BY_IMAGE, count=len(images))
    split_by_key = partition_groups(group_sizes, fractions, seed)
    splits: Splits = {name: [] for name in fractions}
    for image, key in zip(images, group_keys, strict=True):
        splits[split_by_key[key]].append(image)
    return {name: split_images for name, split_images in splits.items() if split_images}


def make_folds(dataset: Dataset, seed: int, fold_count: int | None) -> list[Splits]:
    """Return `fold_count` cross-validation folds that test each image once, or a single split for None."""
    if fold_count is None:
        return [split_by_group(dataset, UNSPLIT, DEFAULT_FRACTIONS, seed, min_groups=2)]
    if fold_count < 3:
        raise UserError(f"`folds` is {fold_count}. Use 3 or more: a fold has a train, val and test subset.")
    fractions = {str(index): 1 for index in range(fold_count)}
    subsets = list(split_by_group(dataset, UNSPLIT, fractions, seed, min_groups=fold_count).values())
    folds = []
    for index in range(fold_count):
        test_images, val_images, *train_subsets = subsets[index:] + subsets[:index]
        folds.append({"train": list(chain(*train_subsets)), "val": val_images, "test": test_images})
    return folds


def write_splits(path: Path, folds: Sequence[Splits]) -> list[dict[str, list[str]]]:
    """Write a splits file, and return its `folds`."""
    names = [{split: [image.name for image in images] for split, images in fold.items()} for fold in folds]
    write_json(path, SplitsFile("mmtiny-splits", SPLITS_FILE_VERSION, names), indent=1)
    return names


def apply_splits_file(dataset: Dataset, options: DataOptions) -> Dataset:
    """Return `dataset` with the splits of the file `options.splits`, or with its own if that is None."""
    if options.splits is None:
        if options.fold is None:
            return dataset
        if not (dataset.format and dataset.format.has_official_folds):
            raise UserError(
                f"`fold={options.fold}` requires `splits`, a file written by `mmtiny data split` with `folds=K`."
            )
        return replace(dataset, has_managed_splits=True)
    path = Path(options.splits)
    names_by_split = _read_fold(path, options.fold)
    images_by_name = {image.name: image for image in dataset}
    listed_names = set(chain(*names_by_split.values()))
    if missing_names := sorted(listed_names - images_by_name.keys()):
        raise UserError(
            f"{path} lists images that are missing from {dataset.root}: {format_truncated_list(missing_names)}. "
            "Restore them or split again."
        )
    for name in sorted(images_by_name.keys() - listed_names):
        dataset.diagnostics.add(DiagnosticCode.NOT_IN_SPLITS_FILE, name, file_name=path.name)
    splits = {split: [images_by_name[name] for name in names] for split, names in names_by_split.items()}
    return replace(dataset, splits=splits, has_managed_splits=True)


def _read_fold(path: Path, fold: int | None) -> dict[str, list[str]]:
    """Return the image names of each split. `fold` is 1-based, and optional if the file has one fold."""
    content = read_json(path, SplitsFile)
    validate_format_version(path, content.version, SPLITS_FILE_VERSION)
    fold_count = len(content.folds)
    if fold is None and fold_count == 1:
        fold = 1
    if fold is None or not 1 <= fold <= fold_count:
        raise UserError(f"{path} has folds 1 to {fold_count}, but `fold` is {fold}. Choose one of them.")
    return content.folds[fold - 1]


def ensure_train_val_splits(dataset: Dataset, options: DataOptions) -> Dataset:
    """Apply `options.splits`, and create the splits that training requires.

    A dataset with train and test gets a val split from train. Any other dataset without both train and val is
    pooled and split into all three. No val split is created if `options.val_fraction` is 0.
    """
    dataset = apply_splits_file(dataset, options)
    if dataset.splits.keys() >= {"train", "val"}:
        return dataset
    has_train_and_test = dataset.splits.keys() >= {"train", "test"}
    if has_train_and_test and not options.val_fraction:
        return dataset
    test_fraction = 0 if has_train_and_test else DEFAULT_FRACTIONS["test"]
    fractions = {"val": options.val_fraction, "test": test_fraction}
    fractions = {"train": round(1 - sum(fractions.values()), 6), **fractions}
    fractions = {name: fraction for name, fraction in fractions.items() if fraction}
    if has_train_and_test:
        splits = split_by_group(dataset, "train", fractions, options.split_seed, min_groups=2)
        splits["test"] = dataset.splits["test"]
        description = "val is split from train"
    else:
        splits = split_by_group(dataset, UNSPLIT, fractions, options.split_seed, min_groups=2)
        percentages = "/".join(f"{100 * fraction:g}" for fraction in fractions.values())
        description = f"the images are split {percentages}"
    source = f"{dataset.source}; {description} with seed {options.split_seed}"
    return replace(dataset, splits=splits, source=source, has_managed_splits=True)
