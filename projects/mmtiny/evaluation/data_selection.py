"""Selects the dataset and split on which a trained model is evaluated."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmtiny.checkpoints.work_dir import WorkDirectory
from mmtiny.data.dataset import Dataset
from mmtiny.data.loading.loader import read_usable_dataset
from mmtiny.data.options import DataOptions
from mmtiny.data.splits.grouping import compute_file_hashes
from mmtiny.data.splits.splitter import apply_splits_file, ensure_train_val_splits, select_reported_split
from mmtiny.errors import UserError
from mmtiny.inference.predictor import Predictor
from mmtiny.utils.files import make_absolute_path
from mmtiny.utils.logging import logger
from mmtiny.zoo.weights import locate_weights

# The options that determine which images a split contains.
SPLIT_OPTIONS = ("labels", "modality", "pair", "splits", "fold", "val_fraction", "split_seed", "group_by")


def load_evaluation_data(
    weights: Path,
    predictor: Predictor,
    config: str | Path | None,
    overrides: Mapping[str, Any],
    split: str | None = None,
    keep_raw_annotations: bool = False,
) -> tuple[Dataset, str]:
    """Return the dataset, remapped to the model's classes, and the split to evaluate.

    The training dataset is loaded and split as it was for training. Any other dataset without splits is
    evaluated in full.
    """
    work_directory = WorkDirectory(locate_weights(weights).parent)
    run_record = work_directory.read_record()
    metadata = predictor.metadata
    requested_options = {
        key.removeprefix("dataset."): value for key, value in overrides.items() if key.startswith("dataset.")
    }
    config_options = load_optional_config(config, overrides).get("dataset", {})
    if run_record and not Path(config_options.get("root") or ".").exists():
        config_options["root"] = None  # Training overrode the config's root, so use the recorded one.

    if (
        run_record
        and _selects_training_data(run_record.dataset, config_options | requested_options)
        and work_directory.splits_file.exists()
    ):
        options = DataOptions.from_layers(run_record.dataset, requested_options)
        dataset = read_usable_dataset(options, keep_raw_annotations=keep_raw_annotations)
        dataset = apply_splits_file(dataset, DataOptions(splits=str(work_directory.splits_file)))
        recorded_split = run_record.default_split
    else:
        recorded_root = {"root": run_record and run_record.dataset["root"]}
        model_options = {"classes": metadata.classes, "shapes": "oriented" if metadata.oriented else "boxes"}
        options = DataOptions.from_layers(
            metadata.dataset, recorded_root, config_options, requested_options, model_options
        )
        dataset = read_usable_dataset(options, keep_raw_annotations=keep_raw_annotations)
        dataset = apply_splits_file(dataset, options)
        dataset = _reproduce_training_splits(dataset, options, set(metadata.train_hashes)) or dataset
        recorded_split = None

    expects_pairs = metadata.preprocess.pair is not None
    if (options.modality == "fused") != expects_pairs:
        expected_input = "fused pairs" if expects_pairs else "single images"
        raise UserError(
            f"`modality` is '{options.modality}', but {weights} takes {expected_input}. Omit `modality`."
        )
    dataset = dataset.remap_classes(metadata.classes, options.skip_classes)
    for line in dataset.format_summary():
        logger.info(line)
    return dataset, split or select_reported_split(dataset, "test", recorded_split)


def load_optional_config(config: str | Path | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config that the user passed, or {} without one."""
    if not config:
        return {}
    from mmtiny.config.loader import load_config  # Deferred, because it imports torch.

    return load_config(config, overrides=dict(overrides)).to_dict()


def _selects_training_data(training_options: dict[str, Any], overrides: dict[str, Any]) -> bool:
    original = DataOptions.from_layers(training_options)
    requested = DataOptions.from_layers(training_options, overrides)
    if (
        make_absolute_path(requested.root or "").resolve()
        != make_absolute_path(original.root or "").resolve()
    ):
        return False
    return all(getattr(original, name) == getattr(requested, name) for name in SPLIT_OPTIONS)


def _reproduce_training_splits(
    dataset: Dataset, options: DataOptions, train_hashes: set[str]
) -> Dataset | None:
    """Split an unsplit `dataset` as training does. Return None unless its train split has exactly `train_hashes`."""
    if len(dataset.splits) != 1 or not train_hashes:
        return None
    if not train_hashes < set(compute_file_hashes(list(dataset))):
        return None
    try:
        split_dataset = ensure_train_val_splits(dataset, options)
    except UserError:  # There are too few groups, so training cannot have used these options.
        return None
    return (
        split_dataset if set(compute_file_hashes(split_dataset.get_split("train"))) == train_hashes else None
    )
