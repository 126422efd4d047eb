"""Removes paths from a config before it is stored in a checkpoint."""

from typing import Any

import msgspec

PUBLIC_STRING_KEYS = ("model_name", "preset", "recipe", "amp", "default_scope")
# Paths can contain personal names, so these keys are stored only in the work directory.
PRIVATE_DATASET_KEYS = ("root", "labels", "splits", "group_by")


def redact_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of JSON types only, without paths."""
    # Any other top-level string, such as work_dir or a user's variable, may be a path.
    redacted = {
        key: value for key, value in config.items() if key in PUBLIC_STRING_KEYS or not isinstance(value, str)
    }
    redacted["dataset"] = {
        key: value for key, value in config["dataset"].items() if key not in PRIVATE_DATASET_KEYS
    }
    return msgspec.json.decode(msgspec.json.encode(redacted, enc_hook=repr))
