"""Derives the config values that depend on the dataset or on other keys. Derivation is idempotent."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from mmengine.config import Config

from mmtiny.config.dataset import get_input_channels
from mmtiny.config.geometry import (
    DEFAULT_LEVELS,
    fit_geometry,
    get_configured_levels,
    get_model_levels,
    is_overhead,
    record_training_scale,
)
from mmtiny.config.validation import parse_duration, validate_positive_int
from mmtiny.data.dataset import Dataset
from mmtiny.data.options import DataOptions
from mmtiny.errors import UserError
from mmtiny.io.preprocessing import SIZE_DIVISOR, PreprocessConfig
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.config_tree import iter_nested_dicts

# With crops, an epoch samples each image once per this many input pixels, and at least once.
PIXELS_PER_SAMPLE = 640 * 640
DEFAULT_EPOCHS = 100
DEFAULT_STEP_RANGE = (3000, 100_000)
DEFAULT_VALIDATION_COUNT = 10
MAX_WARMUP_FRACTION = 0.25
MIN_MOSAIC_FRACTION = 0.5
# The epoch count is unknown under a time budget, so these fractions of the run replace the epoch settings.
TIME_BUDGET_WARMUP_FRACTION = 0.05
TIME_BUDGET_MOSAIC_FRACTION = 0.9
SMALL_BOX_ASSIGNMENT = {"min_box_cells": 1.5, "min_iou": 0.05, "reserve_anchors": True}


def derive_config(
    cfg: Config, dataset: Dataset, resumed_config: dict[str, Any] | None = None
) -> PreprocessConfig:
    """Complete `cfg` in place for training on `dataset`, and return the preprocessing of its images.

    `resumed_config` is the stored config of a run that resumes. Its crop size, flips and assignment settings
    are kept unless `cfg` sets them, because another version of mmtiny may derive them differently.
    """
    resumed_nodes = iter_nested_dicts(resumed_config)
    resumed_crop = next((node for node in resumed_nodes if node.get("type") == "ObjectCrop"), {})
    options = DataOptions.from_layers(cfg.dataset)
    images = dataset.get_split("train")
    channels = cfg.input_channels or get_input_channels(dataset, options)
    geometry = fit_geometry(cfg, images)
    if geometry.crop_size and not cfg.get("crop_size"):
        geometry = replace(geometry, crop_size=resumed_crop.get("size", geometry.crop_size))

    cfg.dataset.classes = tuple(dataset.classes)
    for node in iter_nested_dicts(cfg.model):
        if "levels" in node:
            _set_derived_value(cfg, node, "levels", list(geometry.levels), "the top-level key levels")
    derive_model_config(cfg, len(dataset.classes), channels, geometry.levels)

    for transform in cfg.train_pipeline:
        if transform["type"] == "ObjectCrop":
            _set_derived_value(cfg, transform, "size", geometry.crop_size, "crop_size")
            overhead = resumed_crop.get("overhead") if options.overhead is None else options.overhead
            if overhead is None:
                overhead = is_overhead(dataset)
            _set_derived_value(cfg, transform, "overhead", overhead, "dataset.overhead")
            _guarantee_positive_samples(cfg.model, resumed_config)
        elif transform["type"] == "Mosaic":
            input_size = validate_positive_int("input_size", cfg.input_size or 0, SIZE_DIVISOR)
            _set_derived_value(cfg, transform, "size", input_size, "input_size")

    preprocess = PreprocessConfig(
        channels=channels,
        input_size=geometry.input_size,
        intensity=options.intensity,
        pair=dataset.pair if options.modality == "fused" else None,
        max_object_size=geometry.max_object_size,
        scale=geometry.scale,
    )
    preprocess = replace(
        record_training_scale(dataset, preprocess, options.gsd),
        window=options.intensity is None,
        fixed_input_size=(geometry.crop_size or geometry.input_size) if cfg.get("fixed_input") else None,
    )
    _derive_schedule(cfg, _count_crops_per_epoch(images, preprocess) if geometry.crop_size else len(images))
    if "val" not in dataset.splits:
        cfg.budget["steps_between_validations"] = None
    cfg.derived = True
    return preprocess


def derive_model_config(
    cfg: Config, num_classes: int, channels: int, levels: Sequence[int] | None = None
) -> None:
    """Set every `num_classes`, `input_channels` and `levels` in `cfg.model`."""
    strides = list(levels or get_configured_levels(cfg) or get_model_levels(cfg.model) or DEFAULT_LEVELS)
    values = {"num_classes": num_classes, "input_channels": channels, "levels": strides}
    for node in iter_nested_dicts(cfg.model):
        node.update({key: value for key, value in values.items() if key in node})


def _guarantee_positive_samples(model: dict[str, Any], resumed_config: dict[str, Any] | None) -> None:
    """Without these settings, task-aligned assignment skips a box that contains or wins no anchor point."""
    settings = SMALL_BOX_ASSIGNMENT
    if resumed_config:
        stored_keys = {key for node in iter_nested_dicts(resumed_config["model"]) for key in node}
        settings = {key: value for key, value in settings.items() if key in stored_keys}
    for node in iter_nested_dicts(model):
        if "SparseTaskAlignedAssigner" in str(node.get("assigner", {}).get("type")):
            for key, value in settings.items():
                node.setdefault(key, value)


def _count_crops_per_epoch(images: Sequence[ImageRecord], preprocess: PreprocessConfig) -> int:
    pixel_counts = (math.prod(preprocess.compute_input_size(image.size_wh)) for image in images)
    return sum(max(pixel_count // PIXELS_PER_SAMPLE, 1) for pixel_count in pixel_counts)


def _derive_schedule(cfg: Config, samples_per_epoch: int) -> None:
    """Set `cfg.budget`, and convert the warmup and the end of mosaic from epochs to fractions of the run."""
    train_cfg = cfg.train_cfg
    batch_size = validate_positive_int("batch_size", cfg.batch_size or 0) or 1
    accumulation_steps = cfg.optim_wrapper.get("accumulative_counts")
    validate_positive_int("optim_wrapper.accumulative_counts", accumulation_steps)
    steps_per_epoch = samples_per_epoch / batch_size / (accumulation_steps or 1)
    cfg.budget = _compute_budget(train_cfg, steps_per_epoch)

    def to_run_fraction(epochs: float) -> float:
        return epochs * steps_per_epoch / cfg.budget["steps"]

    if "warmup_epochs" in train_cfg:
        warmup = TIME_BUDGET_WARMUP_FRACTION
        if not cfg.budget["seconds"]:
            warmup = min(to_run_fraction(train_cfg["warmup_epochs"]), MAX_WARMUP_FRACTION)
        _set_derived_value(cfg, cfg.lr_schedule, "warmup", warmup, "train_cfg.warmup_epochs")
    for transform in cfg.train_pipeline:
        if transform["type"] == "Mosaic" and "close_mosaic_epochs" in train_cfg:
            progress = TIME_BUDGET_MOSAIC_FRACTION
            if not cfg.budget["seconds"]:
                progress = max(1 - to_run_fraction(train_cfg["close_mosaic_epochs"]), MIN_MOSAIC_FRACTION)
            _set_derived_value(
                cfg, transform, "disable_at_progress", progress, "train_cfg.close_mosaic_epochs"
            )


def _compute_budget(train_cfg: dict[str, Any], steps_per_epoch: float) -> dict[str, Any]:
    """The arguments of `mmtiny.engine.budget.Budget`."""
    max_iters, max_epochs, val_interval = (
        validate_positive_int(f"train_cfg.{key}", train_cfg.get(key))
        for key in ("max_iters", "max_epochs", "val_interval")
    )
    if max_iters:
        steps = max_iters
    elif max_epochs:
        steps = math.ceil(max_epochs * steps_per_epoch)
    else:
        steps = math.ceil(np.clip(DEFAULT_EPOCHS * steps_per_epoch, *DEFAULT_STEP_RANGE))
    if val_interval:
        steps_between_validations = val_interval if max_iters else val_interval * steps_per_epoch
    else:
        steps_between_validations = max(steps / DEFAULT_VALIDATION_COUNT, steps_per_epoch)
    duration = train_cfg.get("time")
    return {
        "steps": steps,
        "seconds": None if duration is None else parse_duration(duration),
        "steps_between_validations": max(math.ceil(steps_between_validations), 1),
    }


def _set_derived_value(cfg: Config, node: dict[str, Any], key: str, value: Any, source_key: str) -> None:
    """Overwrite a previously derived value, but raise for a conflicting value that the user set."""
    if node.get(key) not in (None, value) and not cfg.get("derived"):
        raise UserError(
            f"The config sets {key} to {node[key]!r}, but it is derived from {source_key}. "
            f"Set {source_key} instead."
        )
    node[key] = value
