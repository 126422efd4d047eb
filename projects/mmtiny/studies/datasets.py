"""Prepares a study's datasets, and loads the data that all runs of one fold share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from mmengine.config import Config

from mmtiny.config.dataset import load_config_dataset
from mmtiny.data.dataset import Dataset
from mmtiny.data.loading.loader import read_usable_dataset, validate_has_boxes
from mmtiny.data.options import DataOptions
from mmtiny.data.splits.grouping import compute_file_hashes, infer_group_keys
from mmtiny.data.splits.splitter import (
    SplitsFile,
    ensure_train_val_splits,
    make_folds,
    select_reported_split,
    write_splits,
)
from mmtiny.data.synthetic import write_scenes
from mmtiny.metrics.protocols import EvaluationProtocol
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import Instances
from mmtiny.studies.schema import DatasetSpec, make_directory_name
from mmtiny.utils.files import read_json
from mmtiny.utils.hashing import hash_json
from mmtiny.utils.outputs import wrap_write_errors


@dataclass
class FoldData:
    """One fold's dataset, split as training splits it.

    Attributes:
        split: The evaluated split: test if it has ground truth, and otherwise val.
        split_hashes: Of each split's images and annotations, and under "groups" of the evaluated split's grouping.
    """

    dataset: Dataset
    split: str
    oriented: bool
    split_hashes: dict[str, str]

    @classmethod
    def from_config(
        cls, cfg: Config, protocol: EvaluationProtocol, splits_files: Sequence[Path] = ()
    ) -> Self:
        """Load the dataset of `cfg`.

        Args:
            splits_files: The splits.json of each run of the fold. If all exist, they replace a seeded split of the
                same images: the seeded split depends on the grouping rules, which change between versions.
        """
        dataset = _load_split_dataset(cfg, splits_files, keep_raw_annotations=False)
        oriented = cfg.dataset.shapes == "oriented"
        split = select_reported_split(dataset, "compare")
        validate_has_boxes(dataset, split)
        split_hashes = {
            name: _hash_split(images, dataset.classes, oriented) for name, images in dataset.splits.items()
        }
        group_keys = infer_group_keys(dataset.splits[split], dataset.group_by)
        _, group_indices = np.unique(group_keys, return_inverse=True)
        split_hashes["groups"] = hash_json(group_indices.tolist())
        if protocol.keep_raw_annotations:
            dataset = _load_split_dataset(cfg, splits_files, keep_raw_annotations=True)
        return cls(dataset, split, oriented, split_hashes)


def _load_split_dataset(cfg: Config, splits_files: Sequence[Path], keep_raw_annotations: bool) -> Dataset:
    dataset = load_config_dataset(cfg, keep_raw_annotations)
    options = DataOptions.from_layers(cfg.dataset)
    is_seeded = not options.splits and not dataset.splits.keys() >= {"train", "val"}
    if is_seeded and splits_files and all(_lists_all_images(path, dataset) for path in splits_files):
        options = DataOptions.from_layers(cfg.dataset, {"splits": splits_files[0], "fold": 1})
    return ensure_train_val_splits(dataset, options)


def _lists_all_images(splits_file: Path, dataset: Dataset) -> bool:
    if not splits_file.is_file():
        return False
    folds = read_json(splits_file, SplitsFile).folds
    listed_names = {name for fold in folds for names in fold.values() for name in names}
    return listed_names == {image.name for image in dataset}


def _hash_split(images: list[ImageRecord], classes: list[str], oriented: bool) -> str:
    annotations = [_serialize_instances(image.objects, oriented) for image in images]
    return hash_json([classes, sorted(zip(compute_file_hashes(images), annotations, strict=True))])


def _serialize_instances(instances: Instances, oriented: bool) -> list[list[Any]]:
    if oriented:
        coordinates = [polygon.round(2).tolist() for polygon in instances.get_polygons()]
    else:
        coordinates = instances.boxes.round(2).tolist()
    return [coordinates, instances.labels.tolist(), instances.ignore_types.tolist()]


def dataset_exists(spec: DatasetSpec) -> bool:
    return bool(spec.options.get("root")) and Path(spec.options["root"]).exists()


def prepare_dataset(spec: DatasetSpec, work_dir: Path) -> None:
    """Generate the synthetic images and folds that `spec` requests, unless they exist, and set their paths in it."""
    directory = work_dir / "data" / make_directory_name(spec.name)
    if spec.synthetic_counts:
        root = directory / f"scenes_{hash_json(spec.synthetic_counts)[:8]}"
        if not root.exists():
            temporary_root = root.with_suffix(".partial")
            with wrap_write_errors(root):
                write_scenes(temporary_root, spec.synthetic_counts)
                temporary_root.rename(root)
        spec.options["root"] = str(root)
    if isinstance(spec.folds, int) and not spec.options.get("splits") and dataset_exists(spec):
        _prepare_folds(spec, spec.folds, directory)


def _prepare_folds(spec: DatasetSpec, fold_count: int, directory: Path) -> None:
    options = DataOptions.from_layers(spec.options)
    dataset = read_usable_dataset(options)
    if dataset.format and dataset.format.has_official_folds:
        return
    images = list(dataset)
    image_names = [image.name for image in images]
    inputs_hash = hash_json([options.split_seed, image_names, infer_group_keys(images, dataset.group_by)])
    splits_file = directory / f"folds_{fold_count}_{inputs_hash[:8]}.json"
    if not splits_file.exists():
        write_splits(splits_file, make_folds(dataset, options.split_seed, fold_count))
    spec.options["splits"] = str(splits_file)
