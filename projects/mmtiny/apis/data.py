"""`check_data`, `convert_data`, `split_data` and `browse_data`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmtiny.apis.arguments import StrPath, build_overrides, validate_count
from mmtiny.errors import UserError
from mmtiny.utils.config_tree import iter_nested_dicts
from mmtiny.utils.logging import logger

DEFAULT_OVERLAP_RATIO = 0.2
DEFAULT_BROWSE_DIRECTORY = "work_dirs/browse"


def check_data(data: StrPath, *, model: StrPath | None = None, **dataset: Any) -> dict[str, Any]:
    """Compute dataset statistics, and find invalid annotations and data leakage.

    An annotation file that cannot be parsed raises UserError.

    Args:
        data: A dataset directory or annotation file.
        model: Check box sizes against the strides and input size of this model or config; by default against
            strides 8, 16 and 32 at native resolution.
        **dataset: Keys of a config's `dataset`, such as `labels` and `group_by`.

    Returns:
        Image and box counts, a histogram of box sizes, `warnings` and `errors`.
    """
    from mmtiny.data.check import STRIDES, check_dataset
    from mmtiny.data.loading.loader import read_dataset
    from mmtiny.data.options import DataOptions
    from mmtiny.data.splits.splitter import apply_splits_file
    from mmtiny.io.preprocessing import PreprocessConfig

    options = DataOptions.from_layers(dataset, {"root": data})
    loaded_dataset = apply_splits_file(read_dataset(options), options)
    is_fused = options.modality == "fused"
    if model is None or not loaded_dataset.splits:
        return check_dataset(loaded_dataset, is_fused)

    from mmtiny.config.geometry import fit_geometry
    from mmtiny.config.loader import load_config

    cfg = load_config(model)
    geometry = fit_geometry(cfg, loaded_dataset.get_training_images())
    declared_strides = (
        module_config.get("featmap_strides", geometry.levels)
        for module_config in iter_nested_dicts(cfg.model)
        if "featmap_strides" in module_config or "levels" in module_config
    )
    preprocess = PreprocessConfig(1, geometry.input_size, scale=geometry.scale)
    return check_dataset(loaded_dataset, is_fused, next(declared_strides, STRIDES), preprocess)


def convert_data(
    data: StrPath,
    destination: StrPath,
    to: str,
    *,
    tile: int | None = None,
    overlap: int | None = None,
    overwrite: bool = False,
    allow_burned_in_text: bool = False,
    **dataset: Any,
) -> list[str]:
    """Write a dataset's images and annotations in another format.

    Args:
        data: A dataset directory or annotation file.
        destination: A new or empty directory, or an earlier conversion.
        to: "coco", "yolo", "voc", "dota" or a registered format.
        tile: Split the images into square tiles of this size in pixels.
        overlap: The tile overlap in pixels; by default 20% of `tile`.
        overwrite: Replace the output of an earlier conversion with other inputs.
        allow_burned_in_text: Also convert DICOM files flagged with burned-in text.
        **dataset: Keys of a config's `dataset`, such as `labels` and `splits`.

    Returns:
        Diagnostic messages about annotations that were changed or omitted.
    """
    from mmtiny.data.convert import ConversionOptions, convert_dataset
    from mmtiny.data.loading.loader import read_usable_dataset
    from mmtiny.data.options import DataOptions
    from mmtiny.data.splits.splitter import apply_splits_file

    options = DataOptions.from_layers(dataset, {"root": data})
    loaded_dataset = apply_splits_file(read_usable_dataset(options, load_polygons=True), options)
    if overlap is None:
        overlap = round((tile or 0) * DEFAULT_OVERLAP_RATIO)
    conversion = ConversionOptions(to, tile, overlap, options.modality == "fused", allow_burned_in_text)
    image_count = convert_dataset(loaded_dataset, Path(destination), conversion, overwrite)
    for line in loaded_dataset.format_summary():
        logger.info(line)
    logger.info(f"Wrote {image_count} images and their annotations to {destination}.")
    return loaded_dataset.diagnostics.format_lines()


def split_data(
    data: StrPath,
    out: StrPath = "splits.json",
    *,
    folds: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
    **dataset: Any,
) -> list[dict[str, list[str]]]:
    """Pool all images of a dataset, split them by group, and write a split file.

    Args:
        data: A dataset directory or annotation file.
        out: The split file.
        folds: The number of cross-validation folds. Each image is in the test split of exactly one.
        seed: The random seed.
        overwrite: Replace an earlier output of this function.
        **dataset: Keys of a config's `dataset`, such as `labels` and `group_by`.

    Returns:
        For each fold, the image names by split.
    """
    from mmtiny.data.dataset import validate_output_outside_dataset
    from mmtiny.data.loading.loader import read_usable_dataset
    from mmtiny.data.options import DataOptions
    from mmtiny.data.splits.splitter import make_folds, write_splits
    from mmtiny.utils.outputs import OutputJob

    output_path = Path(out)
    job = OutputJob.for_files("data split", output_path, overwrite=overwrite)
    if output_path.exists() and not overwrite:
        raise UserError(
            f"{out} exists, and runs may depend on it. Choose another `out`, or pass `overwrite=True`."
        )
    loaded_dataset = read_usable_dataset(DataOptions.from_layers(dataset, {"root": data}))
    validate_output_outside_dataset(output_path, loaded_dataset.root)
    with job:
        names_by_fold = write_splits(output_path, make_folds(loaded_dataset, seed, folds))
    for line in loaded_dataset.format_summary():
        logger.info(line)
    fold_hint = " and `fold=K`" if folds else ""
    logger.info(f'Wrote {out}. Train on it with `splits="{out}"`{fold_hint}.')
    return names_by_fold


def browse_data(
    data: StrPath,
    out: StrPath = DEFAULT_BROWSE_DIRECTORY,
    *,
    model: StrPath = "aid_yolo",
    recipe: str | None = None,
    split: str | None = None,
    count: int = 16,
    seed: int | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    allow_burned_in_text: bool = False,
    **dataset: Any,
) -> None:
    """Write annotated images to `out/labels` and augmented training samples to `out/augmented`.

    Args:
        data: A dataset directory or annotation file.
        out: The output directory.
        model: The model or config with the training pipeline.
        recipe: The training recipe, "fast" or "paper".
        split: The split to sample; by default train, or else the first.
        count: The number of images in each directory.
        seed: The random seed; by default the config's.
        cfg_options: Config overrides by dotted key.
        overwrite: Replace the output of an earlier job with other inputs.
        allow_burned_in_text: Also write the pixels of DICOM files flagged with burned-in text.
        **dataset: Keys of the config's `dataset`, such as `labels` and `fold`.
    """
    validate_count("count", count)
    from mmtiny.apis.browse import browse_dataset
    from mmtiny.config.loader import load_config

    cfg = load_config(model, recipe, build_overrides(cfg_options, data, dataset, {"randomness.seed": seed}))
    browse_dataset(cfg, Path(out), split, count, overwrite, allow_burned_in_text)
