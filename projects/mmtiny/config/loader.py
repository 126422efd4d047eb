"""Reads a config and composes it with the defaults, a recipe, a preset and overrides."""

import difflib
import errno
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmtiny import compat
from mmtiny.config.migrations import migrate_config, validate_no_former_names
from mmtiny.config.stock import adapt_stock_config
from mmtiny.config.validation import OPTIONAL_KEYS, REPLACED_KEYS, validate_config, validate_variable_names
from mmtiny.errors import OutputError, UserError
from mmtiny.zoo.configs import CONFIG_DIRECTORY, list_base_configs, list_model_configs, resolve_config_path

compat.install()

DEFAULT_RECIPE = "fast"
# A full disk, a file size limit and a disk quota.
WRITE_ERRNOS = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)


def merge_preset(config_value: Any, recipe_value: Any, preset_value: Any) -> Any:
    """Use the preset's value wherever the config's equals the recipe's, recursively.

    A dict of another `type`, such as another optimizer, inherits no setting from the one that it replaces.
    """
    if not all(isinstance(value, Mapping) for value in (config_value, recipe_value, preset_value)):
        return preset_value if config_value == recipe_value else config_value
    recipe_type = recipe_value.get("type")
    if config_value.get("type") != recipe_type:
        return config_value
    if preset_value.get("type", recipe_type) != recipe_type:
        changes = {key: value for key, value in config_value.items() if value != recipe_value.get(key)}
        return {**preset_value, **changes}
    merged = dict(config_value)
    for key, value in preset_value.items():
        merged[key] = merge_preset(config_value.get(key), recipe_value.get(key), value)
    return merged


def load_config(
    model: str | Path, recipe: str | None = None, overrides: Mapping[str, Any] | None = None
) -> Config:
    """`compose_config`, rejecting keys that would have no effect."""
    cfg = compose_config(model, recipe, overrides, validate_names=True)
    validate_config(cfg.to_dict())
    return cfg


def compose_config(
    model: str | Path, recipe: str | None, overrides: Mapping[str, Any] | None, validate_names: bool = False
) -> Config:
    """Read a config, and fill in the default dataset, schedule and runtime wherever it has none.

    Args:
        model: A config file, a `mmtiny::` path or a name that `mmtiny list` shows.
        recipe: Replaces the config's schedule, unless that is already of this recipe.
        overrides: Values by dotted key, as in `cfg_options`.
        validate_names: Reject misspelled top-level keys.
    """
    path = locate_config(str(model))
    parsed = _parse_config(path)
    file_config = _remove_default_scopes(parsed.to_dict())
    if path in list_model_configs().values():
        file_config["model_name"] = path.stem
    if "model" not in file_config:
        raise UserError(f"{model} defines no model. Add one to its _base_; `mmtiny list` shows them.")
    is_derived = file_config.get("derived")
    file_config = migrate_config(file_config) if is_derived else adapt_stock_config(file_config)

    schedules = list_base_configs("schedules")
    recipe = recipe or file_config.get("recipe", DEFAULT_RECIPE)
    if recipe not in schedules:
        raise UserError(f"There is no recipe '{recipe}'. Choose from {', '.join(schedules)}.")
    # Applying a preset twice would overwrite values that were since set back to the recipe's.
    is_preset_applied = is_derived and file_config.get("recipe") == recipe
    if file_config.get("recipe", recipe) != recipe:
        schedule_keys = {key for schedule in schedules.values() for key in read_config(schedule)}
        file_config = {key: value for key, value in file_config.items() if key not in schedule_keys}

    defaults = (
        read_config(schedules[recipe])
        | read_config(CONFIG_DIRECTORY / "_base_/runtime.py")
        | read_config(list_base_configs("datasets")["custom"])
    )
    if validate_names and not is_derived:
        validate_variable_names(file_config, [*defaults, *OPTIONAL_KEYS], parsed.text)
    cfg = Config(defaults | file_config)
    for key in ("train_cfg", "train_dataloader", "default_hooks"):
        if key in file_config and isinstance(defaults.get(key), dict):
            cfg[key] = defaults[key] | file_config[key]

    overrides = overrides or {}
    preset = overrides.get("preset", cfg.get("preset"))
    if is_preset_applied and preset != cfg.get("preset"):
        raise UserError(
            f"{model} is a run's config, whose preset is already applied. Set optim_wrapper instead."
        )
    if preset and not is_preset_applied:
        _apply_preset(cfg, defaults, preset)
    _merge_overrides(cfg, overrides)
    validate_no_former_names(cfg.to_dict())
    return cfg


def _apply_preset(cfg: Config, defaults: dict[str, Any], name: str) -> None:
    presets = list_base_configs("presets")
    if name not in presets:
        raise UserError(f"There is no preset '{name}'. Choose from {', '.join(presets)}, or None.")
    for key, value in read_config(presets[name]).get(cfg.recipe, {}).items():
        cfg[key] = merge_preset(cfg[key], defaults[key], value)


def apply_overrides(cfg: Config, overrides: Mapping[str, Any]) -> None:
    """Merge `overrides` into a stored config. Only the overrides are validated."""
    stored_config = cfg.to_dict()
    _merge_overrides(cfg, overrides)
    validate_config(cfg.to_dict(), stored_config)


def _merge_overrides(cfg: Config, overrides: Mapping[str, Any]) -> None:
    known_keys = [*cfg.keys(), *OPTIONAL_KEYS]
    for key, value in overrides.items():
        top_level_key = key.partition(".")[0]
        if top_level_key not in known_keys:
            hint = REPLACED_KEYS.get(top_level_key) or next(
                iter(difflib.get_close_matches(top_level_key, known_keys)), None
            )
            raise UserError(
                f"The config has no '{top_level_key}'. "
                + (f"Set {hint} instead." if hint else f"It has {known_keys}.")
            )
        try:
            cfg.merge_from_dict({key: value})
        except (KeyError, TypeError) as error:
            raise UserError(f"Cannot set {key} to {value!r}: {error}") from None


def locate_config(model: str) -> Path:
    """The path of a config file, a `mmtiny::` path or a model name."""
    model_configs = list_model_configs()
    if model.lower() in model_configs and not Path(model).is_file():
        return model_configs[model.lower()]
    path = resolve_config_path(model)
    if not path.is_file():
        suggestions = difflib.get_close_matches(model.lower(), model_configs, n=5, cutoff=0)
        raise UserError(
            f"'{model}' is neither a config file nor a model. The closest names are {', '.join(suggestions)}; "
            "`mmtiny list` shows them all."
        )
    return path


def read_config(path: Path) -> dict[str, Any]:
    return _remove_default_scopes(_parse_config(path).to_dict())


def _parse_config(path: Path) -> Config:
    try:
        return Config.fromfile(path, lazy_import=False)
    except Exception as error:  # A config is executable, and can raise anything.
        # MMEngine writes a temporary copy of each config that it parses.
        if isinstance(error, OSError) and error.errno in WRITE_ERRNOS:
            raise OutputError(
                f"Cannot write a temporary copy of {path} in {tempfile.gettempdir()}: {error.strerror}. "
                "Check free space and size limits, or set TMPDIR."
            ) from error
        raise UserError(f"The config {path} does not load: {type(error).__name__}: {error}") from error


def _remove_default_scopes(node: Any) -> Any:
    """MMEngine adds `_scope_` to every node of a `mmtiny::` base. That scope is the default, so it is removed."""
    if isinstance(node, dict):
        return {
            key: _remove_default_scopes(value)
            for key, value in node.items()
            if (key, value) != ("_scope_", "mmtiny")
        }
    return type(node)(map(_remove_default_scopes, node)) if isinstance(node, list | tuple) else node


def list_builtin_class_lists() -> list[tuple[str, ...]]:
    return [
        tuple(read_config(path)["dataset"]["classes"] or ())
        for path in list_base_configs("datasets").values()
    ]
