"""Migrations of the files that earlier releases wrote: configs, checkpoints, run overrides and study files."""

import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from mmtiny.errors import UserError
from mmtiny.utils.config_tree import iter_nested_dicts
from mmtiny.utils.hashing import hash_json

OLDEST_CHECKPOINT_VERSION = 3
CHECKPOINT_VERSION = 4
STUDY_SETTINGS_VERSION = 2
STUDY_RECORD_VERSION = 2

# The tables map the names of checkpoint version 3 to those of version 4.
TYPE_RENAMES = {
    "WeightAverageHook": "ProgressEMAHook",
    "ScheduleHook": "LRScheduleHook",
    "SaveHook": "AtomicCheckpointHook",
}
# A detector's `train_cfg` has no type, so it is identified by its assigner's.
OPTION_RENAMES = {
    "Mosaic": {"until": "disable_at_progress"},
    "ObjectCrop": {"balance": "class_balance_power", "object_share": "object_fraction"},
    "PixelPreprocessor": {"host_labels": "keep_labels_on_cpu"},
    "SparseTaskAlignedAssigner": {"min_cells": "min_box_cells", "min_overlap": "min_iou"},
}
# Components of the `state_dict` keys under a detector's backbone, neck or head of each type.
SUBMODULE_RENAMES = {
    "CFNeXt": {"near": "local_conv", "far": "dilated_conv", "perceptron": "mlp"},
    "MLFFNeck": {"enlarge": "upsample"},
    "SpeckNeck": {"narrow": "lateral_convs", "mix": "fusion_convs"},
    "BiFPN": {"narrow": "lateral_convs", "mix": "fusion_convs", "shares": "fusion_weights"},
    "EfficientDetHead": {"spread": "depthwise_conv"},
    "UNetDecoder": {"enlarge": "upsample", "mix": "fusion_convs"},
    "GhostBackbone": {"real": "primary_conv"},
    "GhostNeck": {"real": "primary_conv"},
    "DualAssignmentHead": {"many": "one_to_many", "one": "one_to_one"},
}
# The titles in version 1 of a study record. They are independent of the titles that are displayed now.
PROTOCOL_NAMES_BY_FORMER_TITLE = {
    "COCO AP over all detections": "default",
    "strict COCO AP, as pycocotools": "coco",
    "VOC07 11-point AP": "voc07",
    "VOC07 11-point AP, as DOTA": "voc07",
    "Ultralytics 8.1 AP": "ultralytics",
    "DOTA devkit 11-point AP": "dota",
    "SODA-A AP of areas up to 1024 px": "soda",
}
_CPU_DEVICE_TEXT = re.compile(r"(\d+) CPU thread\(s\)")
_OVERRIDE_KEY = re.compile(r"(train_pipeline\.\d+|model\.train_cfg|model\.data_preprocessor)\.(\w+)")


def migrate_checkpoint(content: dict[str, Any]) -> dict[str, Any]:
    """Convert the unpickled content of a version 3 checkpoint to version 4."""
    model_config = content["config"]["model"]
    migrated = content | {
        "version": CHECKPOINT_VERSION,
        "config": migrate_config(content["config"]),
        "state_dict": migrate_state_dict(content["state_dict"], model_config),
    }
    if training_state := content.get("training"):
        weights = migrate_state_dict(training_state["weights"], model_config)
        migrated["training"] = training_state | {"weights": weights}
    return migrated


def migrate_state_dict(state_dict: Mapping[str, Any], model_config: Mapping[str, Any]) -> dict[str, Any]:
    migrated = {}
    for key, tensor in state_dict.items():
        top_level_name, *components = key.split(".")
        renames = SUBMODULE_RENAMES.get(_get_own_type(model_config.get(top_level_name)), {})
        components = [renames.get(component, component) for component in components]
        migrated[".".join([top_level_name, *components])] = tensor
    return migrated


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy with the current type and option names. A current config is unchanged."""
    return _rename_config(config, TYPE_RENAMES, OPTION_RENAMES)


def migrate_overrides(overrides: dict[str, Any]) -> dict[str, Any]:
    """`migrate_config` for values by dotted key, as run.json stores them."""
    option_renames = {old: new for renames in OPTION_RENAMES.values() for old, new in renames.items()}
    migrated = {}
    for key, value in migrate_config(overrides).items():
        if match := _OVERRIDE_KEY.fullmatch(key):
            key = f"{match[1]}.{option_renames.get(match[2], match[2])}"
        migrated[key] = value
    return migrated


def migrate_study_settings(settings: dict[str, Any], config: dict[str, Any] | None) -> dict[str, Any]:
    """Convert a run's settings.json to the current version.

    Version 1 has no `version` key, stores the budget as text, and hashes the config under its former names.
    That hash is replaced only if it is the hash of `config`, the run's current config.
    """
    if isinstance(settings.get("budget"), str):
        settings = settings | {"budget": _parse_budget_text(settings["budget"])}
    if "version" in settings:
        return settings
    migrated = {"data" if key == "data or split" else key: value for key, value in settings.items()}
    if config is not None:
        option_renames = {
            type_name: _invert_mapping(renames) for type_name, renames in OPTION_RENAMES.items()
        }
        former_config = _rename_config(config, _invert_mapping(TYPE_RENAMES), option_renames)
        if settings.get("config") == hash_json(former_config):
            migrated["config"] = hash_json(config)
    return migrated | {"version": STUDY_SETTINGS_VERSION}


def migrate_study_record(record: dict[str, Any]) -> dict[str, Any]:
    """Convert a run's record.json to the current version.

    Version 1 stores the protocol and the budget as text under `terms`. Text that no release wrote is passed on
    unchanged, so that schema validation reports it.
    """
    if record["version"] != 1:
        return record
    migrated = dict(record)
    terms = migrated.pop("terms", {})
    migrated["version"] = STUDY_RECORD_VERSION
    title = terms.get("convention", "").removesuffix(", with rotated IoU")
    migrated["protocol"] = PROTOCOL_NAMES_BY_FORMER_TITLE.get(title, title)
    if "budget" in terms:
        migrated["budget"] = _parse_budget_text(terms["budget"], terms.get("processor"))
    return migrated


def migrate_machine(machine: dict[str, Any]) -> dict[str, Any]:
    """Convert a run's machine.json, whose `device` was a GPU name or a thread count in words."""
    if "device" not in machine:
        return machine
    if match := _CPU_DEVICE_TEXT.fullmatch(machine["device"]):
        return {"processor": machine.get("processor"), "cpu_threads": int(match[1])}
    return {"processor": machine.get("processor"), "gpu": machine["device"]}


def _parse_budget_text(text: str, processor: str | None = None) -> dict[str, Any] | str:
    """Parse "100 epochs", "1200 steps [of 16 samples]" or "600 s [on DEVICE]". Other text is returned as it is."""
    if match := re.fullmatch(r"(\d+) (epochs|steps)(?: of (\d+) samples)?", text):
        count, unit, batch_size = match.groups()
        return {unit: int(count), "batch_size": int(batch_size)} if batch_size else {unit: int(count)}
    if match := re.fullmatch(r"(\d+(?:\.\d+)?(?:e[+-]\d+)?) s(?: on (.+))?", text):
        seconds, device = match.groups()
        budget: dict[str, Any] = {"seconds": float(seconds)}
        if device:
            budget["machine"] = migrate_machine({"processor": processor, "device": device})
        return budget
    return text


def validate_no_former_names(config: dict[str, Any]) -> None:
    """A user's config is not migrated: it inherits the current names, so a former one would be a second key."""
    for node in iter_nested_dicts(config):
        type_name = _get_own_type(node)
        if type_name in TYPE_RENAMES:
            raise UserError(f"The type {type_name} has been renamed. Use {TYPE_RENAMES[type_name]}.")
        for old, new in OPTION_RENAMES.get(_get_option_owner(node), {}).items():
            if old in node:
                raise UserError(f"The config option {old} has been renamed. Set {new} instead.")


def _rename_config(
    config: dict[str, Any], type_renames: Mapping[str, str], option_renames: Mapping[str, Mapping[str, str]]
) -> dict[str, Any]:
    config = deepcopy(config)
    for node in iter_nested_dicts(config):
        type_name = _get_own_type(node)
        if type_name in type_renames:
            node["type"] = node["type"].replace(type_name, type_renames[type_name])
        renames = option_renames.get(_get_option_owner(node), {})
        options = {renames.get(key, key): value for key, value in node.items()}
        node.clear()
        node.update(options)
    return config


def _get_own_type(node: Any) -> str:
    """A config node's `type` without mmtiny's scope. Other scopes remain, so their types match no table."""
    return str(node.get("type", "")).removeprefix("mmtiny.") if isinstance(node, Mapping) else ""


def _get_option_owner(node: Mapping[str, Any]) -> str:
    return _get_own_type(node) or _get_own_type(node.get("assigner"))


def _invert_mapping(renames: Mapping[str, str]) -> dict[str, str]:
    return {new: old for old, new in renames.items()}
