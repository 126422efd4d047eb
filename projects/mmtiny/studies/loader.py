"""Loads and validates a study's config."""

import re
from pathlib import Path
from typing import Any

import msgspec
from mmengine.config import Config

from mmtiny.config.loader import locate_config, read_config
from mmtiny.config.validation import parse_duration
from mmtiny.data.options import DataOptions
from mmtiny.errors import UserError, format_truncated_list
from mmtiny.metrics.protocols import get_protocol
from mmtiny.studies.schema import Study
from mmtiny.utils.files import make_absolute_path
from mmtiny.zoo.configs import list_base_configs, list_study_configs, read_config_summary, resolve_config_path

# The study sets these config keys, identically for every model.
RESERVED_KEY_PATTERN = re.compile(
    r"(dataset|randomness|recipe|work_dir)(\..*)?|train_cfg(\.(time|max_iters|max_epochs))?"
)
DEFAULT_SEEDS = (0, 1, 2)
MAX_RUNS_PER_DATASET = 10_000


def load_study(source: str | Path, data_root: str | None, overrides: dict[str, Any]) -> Study:
    """Load a config file or a built-in study. `data_root` replaces the root of its only dataset."""
    path = _locate_study(str(source))
    study = _parse_study(path, data_root, overrides)
    if data_root is not None:
        _replace_dataset_root(study, data_root, path)
    study.protocol_name = get_protocol(study.protocol_name).name
    for model in study.models:
        model.name = model.name or Path(model.model).stem
    study.baseline = study.baseline or study.models[0].name
    _validate_budget(study, path)
    _validate_models(study, path)
    _validate_datasets(study, path)
    for dataset in study.datasets:
        for key in ("root", "splits"):
            if dataset.options.get(key):
                dataset.options[key] = str(make_absolute_path(dataset.options[key]))
    return study


def _locate_study(source: str) -> Path:
    builtin_studies = list_study_configs()
    if source in builtin_studies and not Path(source).is_file():
        return builtin_studies[source]
    path = resolve_config_path(source)
    if not path.is_file():
        raise UserError(
            f"'{source}' is neither a file nor a study. The built-in studies are {', '.join(builtin_studies)}."
        )
    return path


def _parse_study(path: Path, data_root: str | None, overrides: dict[str, Any]) -> Study:
    cfg = Config(read_config(path))
    if any(key.partition(".")[0] == "budget" for key in overrides):
        cfg.budget = {}
    try:
        cfg.merge_from_dict(overrides)
        title = read_config_summary(path).rstrip(".") if path.suffix == ".py" else ""
        content = {"title": title or path.stem} | cfg.to_dict()
        content["models"] = [
            {"model": entry} if isinstance(entry, str) else entry for entry in _to_list(content.get("models"))
        ]
        default_folds = content.pop("folds", None)
        dataset_entries = _to_list(content.get("datasets") or data_root)
        content["datasets"] = [_parse_dataset_entry(entry, default_folds) for entry in dataset_entries]
        content["seeds"] = _to_list(content.get("seeds", DEFAULT_SEEDS))
        return msgspec.convert(content, Study)
    except (msgspec.ValidationError, KeyError, TypeError) as error:
        keys = ", ".join(field.encode_name for field in msgspec.structs.fields(Study))
        raise UserError(f"{path}: {error}. A study's keys are folds, {keys}.") from None


def _to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _parse_dataset_entry(entry: Any, default_folds: Any) -> dict[str, Any]:
    """Return the fields of a `DatasetSpec`.

    `entry` is a built-in dataset's name, a directory, or a dict of `dataset` keys with `base`, `name`, `folds`
    and `generated`.
    """
    builtin_datasets = list_base_configs("datasets")
    if not isinstance(entry, str):
        options = dict(entry)
    elif entry not in builtin_datasets:
        options = {"root": entry}
    else:
        options = {"base": entry, "root": entry} if Path(entry).exists() else {"base": entry}
    base = options.pop("base", None)
    if base is not None and base not in builtin_datasets:
        raise UserError(
            f"Unknown dataset '{base}'. Choose from {', '.join(builtin_datasets)}, or set a root."
        )
    name = options.pop("name", None) or base or make_absolute_path(options.get("root") or "generated").name
    folds = options.pop("folds", default_folds)
    synthetic_counts = options.pop("generated", None)
    base_options = read_config(builtin_datasets[base])["dataset"] if base else {}
    return {"name": name, "folds": folds, "generated": synthetic_counts, "options": base_options | options}


def _replace_dataset_root(study: Study, data_root: str, path: Path) -> None:
    if len(study.datasets) > 1:
        raise UserError(
            f"`data` replaces one dataset, but {path} has {len(study.datasets)}. Set their roots in a copy of it."
        )
    (dataset,) = study.datasets
    dataset.name = make_absolute_path(
        data_root
    ).name  # The report must not attribute results to the original.
    dataset.options["root"] = data_root
    dataset.synthetic_counts = None
    for external in study.external_predictions:
        external.dataset = None


def _validate_budget(study: Study, path: Path) -> None:
    if sum(value is not None for value in msgspec.structs.astuple(study.budget)) != 1:
        raise UserError(
            f"{path}: budget needs exactly one of epochs, steps and time, such as dict(time='10m')."
        )
    if study.budget.time is not None:
        parse_duration(study.budget.time)


def _validate_models(study: Study, path: Path) -> None:
    for model in study.models:
        locate_config(model.model)
        for key in study.cfg_options | model.cfg_options:
            if RESERVED_KEY_PATTERN.fullmatch(key):
                raise UserError(
                    f"{path}: cfg_options sets {key}, which all runs must share. Use the study's datasets, seeds, "
                    "recipe and budget."
                )
    model_names = [model.name for model in study.models]
    if study.baseline not in model_names:
        raise UserError(
            f"{path}: the baseline '{study.baseline}' is not one of the models: "
            f"{format_truncated_list(model_names, 20)}."
        )


def _validate_datasets(study: Study, path: Path) -> None:
    dataset_names = [dataset.name for dataset in study.datasets]
    for external in study.external_predictions:
        if external.dataset not in (None, *dataset_names):
            raise UserError(
                f"{path}: outside names the dataset '{external.dataset}', which is not one of "
                f"{format_truncated_list(dataset_names)}."
            )
    _validate_unique("datasets", dataset_names, path)
    for dataset in study.datasets:
        DataOptions.from_layers(dataset.options)
        fold_count = dataset.folds if isinstance(dataset.folds, int) else len(dataset.fold_numbers)
        run_count = len(study.seeds) * len(study.models) * fold_count
        if run_count > MAX_RUNS_PER_DATASET:
            raise UserError(
                f"{path} has {run_count:,} runs on {dataset.name}, and the limit is {MAX_RUNS_PER_DATASET:,}. "
                "Split the study."
            )
        _validate_unique("folds", dataset.fold_numbers, path)
        external_names = [external.name for external in study.get_external_predictions(dataset)]
        _validate_unique("models", [model.name for model in study.models] + external_names, path)
    _validate_unique("seeds", study.seeds, path)


def _validate_unique(key: str, values: list[Any], path: Path) -> None:
    for value in values:
        if values.count(value) > 1:
            raise UserError(f"{path}: {key} has {value!r} twice. List it once, or give each a unique name.")
