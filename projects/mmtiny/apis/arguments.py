"""Conversion of the public functions' arguments."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmtiny.errors import UserError

StrPath = str | Path


def to_paths(paths: StrPath | Sequence[StrPath]) -> list[Path]:
    """Convert one path or a sequence of paths to a list."""
    if isinstance(paths, str | Path):
        return [Path(paths)]
    return [Path(path) for path in paths]


def to_optional_path(path: StrPath | None) -> Path | None:
    return Path(path) if path else None


def to_names(names: str | Sequence[str]) -> list[str]:
    """Convert one name or a sequence of names to a list."""
    return [names] if isinstance(names, str) else list(names)


def validate_count(parameter: str, value: int | None) -> None:
    """Raise UserError if the optional `value` of `parameter` is below 1."""
    if value is not None and value < 1:
        raise UserError(f"`{parameter}` is {value}. Use 1 or more.")


def build_overrides(
    cfg_options: Mapping[str, Any] | None,
    data: StrPath | None,
    dataset_options: Mapping[str, Any],
    config_values: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Merge a function's arguments into config overrides by dotted key.

    `data`, `dataset_options` and `config_values` take precedence over `cfg_options`, except where they are None.
    """
    values = {f"dataset.{key}": value for key, value in {"root": data, **dataset_options}.items()}
    values |= config_values or {}
    overrides = dict(cfg_options or {})
    for key, value in values.items():
        if value is not None:
            overrides[key] = str(value) if isinstance(value, Path) else value
    return overrides
