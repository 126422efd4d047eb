"""The keys under which checkpoints and exports store fields that have another name in Python."""

from collections.abc import Mapping
from typing import Any

STORED_KEYS = {
    "val_metrics": "val_scores",
    "training_state": "training",
    "postprocess": "selection",
    "complexity": "size",
    "max_object_size": "largest_object",
    "max_train_image_size": "trained_side",
    "gsd_range": "ground_range",
    "fixed_input_size": "fixed_side",
}
FIELD_NAMES = {key: name for name, key in STORED_KEYS.items()}


def to_stored_keys(content: Mapping[str, Any]) -> dict[str, Any]:
    """Rename Python field names to stored keys; the inverse of `to_field_names`."""
    return _rename_keys(content, STORED_KEYS)


def to_field_names(content: Mapping[str, Any]) -> dict[str, Any]:
    return _rename_keys(content, FIELD_NAMES)


def _rename_keys(content: Mapping[str, Any], renames: Mapping[str, str]) -> dict[str, Any]:
    """Rename the keys of `content` and of its `preprocess`."""
    renamed = {renames.get(key, key): value for key, value in content.items()}
    if isinstance(renamed.get("preprocess"), Mapping):
        renamed["preprocess"] = _rename_keys(renamed["preprocess"], renames)
    return renamed
