"""Loading a predictor from a checkpoint or an export. Only a checkpoint imports torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmtiny.errors import UserError
from mmtiny.inference.backends.table import EXPORT_BACKENDS
from mmtiny.inference.predictor import Predictor
from mmtiny.utils.process import pause_gc

# Config keys whose values are stored with the weights.
NON_OVERRIDABLE_KEYS = {
    "input_size",
    "image_scale",
    "levels",
    "input_channels",
    "dataset.intensity",
    "dataset.gsd",
}


def detect_export_format(path: Path) -> str | None:
    """The format name of the export at `path`, or None for anything else, such as a checkpoint."""
    return next((name for name, backend in EXPORT_BACKENDS.items() if backend.matches_path(path)), None)


def load_predictor(
    weights: Path, config: str | Path | None = None, overrides: Mapping[str, Any] | None = None
) -> Predictor:
    """Load a predictor with the default options. `config` and `overrides` can change only a checkpoint's model."""
    overrides = dict(overrides or {})
    if invalid_keys := sorted(NON_OVERRIDABLE_KEYS & overrides.keys()):
        raise UserError(f"{invalid_keys[0]} is stored with the weights and cannot be overridden. Omit it.")
    format_name = detect_export_format(weights)
    if format_name is None:
        try:
            with pause_gc():
                from mmtiny.inference.torch_loader import load_checkpoint
        except ModuleNotFoundError as error:
            raise UserError(
                f"{weights} is not an export, and a checkpoint needs {error.name}. Run `mmtiny export` on a "
                "machine with the full installation, and pass the export."
            ) from None
        return load_checkpoint(weights, config, overrides)
    if invalid_keys := [key for key in overrides if not key.startswith("dataset.")]:
        raise UserError(
            f"{weights} is an export, so {invalid_keys[0]} cannot change. Omit it, or use the checkpoint."
        )
    return Predictor(EXPORT_BACKENDS[format_name](weights))
