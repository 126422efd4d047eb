"""Validates config values, and rejects keys that would have no effect, at any depth."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from mmtiny.errors import UserError
from mmtiny.utils.config_tree import iter_nested_dicts

OPTIONAL_KEYS = (
    "preset",
    "min_crop_size",
    "fixed_input",
    "work_dir",
    "custom_imports",
    "sync_bn",
    "find_unused_parameters",
    "model_wrapper_cfg",
    "log_processor",
    "custom_metrics",
)
# MMDetection's keys that would have no effect here, and their replacements.
REPLACED_KEYS = {
    "data_root": "dataset.root",
    "metainfo": "dataset.classes",
    "param_scheduler": "lr_schedule",
    "max_epochs": "train_cfg.max_epochs",
    "num_classes": "dataset.classes",
    **dict.fromkeys(("val_dataloader", "test_dataloader", "val_evaluator", "test_evaluator"), "dataset"),
    "train_dataloader.dataset": "dataset",
    "train_dataloader.sampler": "train_pipeline",
    "train_dataloader.batch_sampler": "train_pipeline",
    "train_dataloader.collate_fn": "train_pipeline",
    "test_pipeline": "input_size or image_scale",
    "test_cfg": "model.test_cfg",
    "val_cfg": "train_cfg.val_interval",
    "tta_model": "`tta=True`",
    "optim_wrapper.constructor": "optim_wrapper.paramwise_cfg",
}
# Stock hooks that cannot work with mmtiny's loops, and their replacements.
REPLACED_HOOKS = {
    **dict.fromkeys(("EMAHook", "MeanTeacherHook"), "default_hooks.ema.window"),
    **dict.fromkeys(
        ("ParamSchedulerHook", "YOLOv5ParamSchedulerHook", "PPYOLOEParamSchedulerHook"), "lr_schedule"
    ),
    **dict.fromkeys(
        ("PipelineSwitchHook", "YOLOXModeSwitchHook", "SetEpochInfoHook"), "train_cfg.close_mosaic_epochs"
    ),
    **dict.fromkeys(("SyncNormHook", "SyncBuffersHook"), "sync_bn"),
    **dict.fromkeys(
        ("NaiveVisualizationHook", "TrackVisualizationHook", "GroundingVisualizationHook"),
        "DetVisualizationHook",
    ),
    "DistSamplerSeedHook": "randomness.seed",
    "PrepareTTAHook": "`tta=True`",
    "SwitchToDeployHook": "`mmtiny export`",
}
SECTION_KEYS = {
    "train_cfg": ("time", "max_iters", "max_epochs", "val_interval", "warmup_epochs", "close_mosaic_epochs"),
    "lr_schedule": ("warmup", "decay_from", "final_ratio", "warmup_bias_lr", "warmup_momentum"),
    "auto_scale_lr": ("enable", "base_batch_size"),
    "randomness": ("seed", "deterministic", "diff_rank_seed"),
    "env_cfg": ("cudnn_benchmark", "mp_cfg", "dist_cfg", "resource_limit"),
    "env_cfg.mp_cfg": ("mp_start_method", "opencv_num_threads"),
    "optim_wrapper": ("type", "optimizer", "clip_grad", "loss_scale", "accumulative_counts", "paramwise_cfg"),
    "optim_wrapper.paramwise_cfg": (
        "custom_keys", "bias_lr_mult", "bias_decay_mult", "norm_decay_mult", "dwconv_decay_mult",
        "flat_decay_mult", "dcn_offset_lr_mult", "bypass_duplicate",
    ),
    "optim_wrapper.clip_grad": ("type", "max_norm", "norm_type", "error_if_nonfinite", "clip_value"),
}  # fmt: skip
DFL_HEADS = ("DFLHead", "OrientedDFLHead", "DualAssignmentHead")
DFL_KEYS = {
    "train_cfg": ("assigner", "min_box_cells", "min_iou", "reserve_anchors"),
    "test_cfg": ("score_thr", "nms_pre", "nms", "max_per_img"),
}
# The keys that the heads of MMDetection, MMYOLO and the baselines read, at the top level or within a stage.
UPSTREAM_KEYS = {
    "train_cfg": (
        "assigner", "sampler", "allowed_border", "pos_weight", "debug", "neg_pos_ratio", "smoothl1_beta",
        "initial_epoch", "initial_assigner", "reg_assigner", "alpha", "beta", "isr", "carl", "dynamic_rcnn",
        "ga_assigner", "ga_sampler", "center_ratio", "ignore_ratio", "init", "refine", "mask_size",
        "pos_radius", "max_num_grid", "num_points", "oversample_ratio", "importance_sample_ratio",
        "rpn", "rpn_proposal", "rcnn", "nms_pre", "max_per_img", "nms", "min_bbox_size",
    ),
    "test_cfg": (
        *DFL_KEYS["test_cfg"], "rpn", "rcnn", "min_bbox_size", "multi_label", "yolox_style", "conf_thr",
        "nms_post", "mask_thr", "mask_thr_binary", "topk", "local_maximum_kernel",
    ),
}  # fmt: skip
STAGES = ("rpn", "rpn_proposal", "rcnn")
SUPPORTED_NMS_TYPES = ("nms", "nms_rotated")
MISSPELLING_SIMILARITY = 0.85
SUGGESTION_SIMILARITY = 0.7
SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def validate_positive_int(key: str, value: Any, multiple: int = 1) -> int | None:
    """Return `value` if it is None or a positive multiple of `multiple`."""
    if value is not None and (not isinstance(value, int) or value <= 0 or value % multiple):
        expected = f"multiple of {multiple}" if multiple > 1 else "integer"
        raise UserError(f"{key} is {value!r}. Use a positive {expected}.")
    return value


def parse_duration(duration: str | float) -> float:
    """Convert `90`, `90s`, `15m`, `1.5h` or `1h30m` to seconds."""
    text = str(duration).lower().replace(" ", "")
    terms = re.findall(r"(\d+(?:\.\d+)?)(min|[smhd]|$)", text)
    seconds = sum(float(value) * SECONDS_PER_UNIT[unit] for value, unit in terms)
    if not re.fullmatch(r"\d+(\.\d+)?|(\d+(\.\d+)?(min|[smhd]))+", text) or not seconds:
        raise UserError(f"The time '{duration}' is not a duration. Write it as 90s, 15m or 1h30m.")
    return seconds


def validate_config(config: Mapping[str, Any], accepted_config: Mapping[str, Any] | None = None) -> None:
    """Raise for the first key without effect. Errors also present in the stored `accepted_config` are skipped."""
    accepted_errors = set(find_config_errors(accepted_config or {}))
    for error in find_config_errors(config):
        if error not in accepted_errors:
            raise UserError(error)


def find_config_errors(config: Mapping[str, Any]) -> Iterator[str]:
    for path, replacement in REPLACED_KEYS.items():
        value = _get_value(config, path)
        # A top-level scalar may be a user's variable.
        if isinstance(value, dict | list) or ("." in path and value is not None):
            yield f"mmtiny does not read the config's {path}. Set {replacement} instead; see docs/mmdetection.md."
    for path, known_keys in SECTION_KEYS.items():
        yield from _find_unknown_keys(path, _get_value(config, path), known_keys)
    yield from _find_model_errors(config.get("model") or {}, has_custom_modules="custom_imports" in config)
    yield from _find_hook_errors(config)
    if (wrapper_type := get_type_name(config.get("optim_wrapper"))) not in ("", "OptimWrapper"):
        yield f"optim_wrapper.type is {wrapper_type!r}. Omit it, and set amp for mixed precision."
    if config.get("resume"):
        yield "mmtiny does not read the config's resume. Pass `resume=True` instead."
    for name, multipliers in (_get_value(config, "optim_wrapper.paramwise_cfg.custom_keys") or {}).items():
        path = f"optim_wrapper.paramwise_cfg.custom_keys.{name}"
        yield from _find_unknown_keys(path, multipliers, ("lr_mult", "decay_mult"))


def validate_variable_names(names: Collection[str], known_keys: Collection[str], source_text: str) -> None:
    """Raise for a top-level name that resembles a key and that `source_text` never uses as a variable."""
    for name in sorted(set(names) - set(known_keys)):
        matches = difflib.get_close_matches(name, known_keys, n=1, cutoff=MISSPELLING_SIMILARITY)
        if matches and len(re.findall(rf"\b{re.escape(name)}\b", source_text)) == 1:
            raise UserError(f"The config sets '{name}', which has no effect. Set {matches[0]} instead.")


def get_type_name(node: Any) -> str:
    """The `type` of a config node, without its scope."""
    return str(node.get("type", "")).rpartition(".")[2] if isinstance(node, Mapping) else ""


def _get_value(config: Any, path: str) -> Any:
    for key in path.split("."):
        config = config.get(key) if isinstance(config, Mapping) else None
    return config


def _find_unknown_keys(
    path: str, section: Any, known_keys: Collection[str], misspellings_only: bool = False
) -> Iterator[str]:
    if not isinstance(section, Mapping):
        return
    for key in section:
        if key in known_keys or key == "_scope_":
            continue
        cutoff = MISSPELLING_SIMILARITY if misspellings_only else SUGGESTION_SIMILARITY
        if matches := difflib.get_close_matches(key, known_keys, n=1, cutoff=cutoff):
            yield f"{path} has no '{key}'. Set {path}.{matches[0]} instead."
        elif not misspellings_only:
            yield f"{path} has no '{key}'. Its keys are {', '.join(known_keys)}."


def _find_hook_errors(config: Mapping[str, Any]) -> Iterator[str]:
    custom_hooks = config.get("custom_hooks") or []
    if not isinstance(custom_hooks, list | tuple):
        yield f"custom_hooks is {custom_hooks!r}. Use a list of dicts."
        return
    default_hooks = config.get("default_hooks") or {}
    for name in ("ema", "history", "checkpoint"):
        if name in default_hooks and default_hooks[name] is None:
            yield f"default_hooks.{name} is None, but every run needs that hook. Omit the key."
    for hook in [*default_hooks.values(), *custom_hooks]:
        if not (name := get_type_name(hook)):
            continue
        if name in REPLACED_HOOKS:
            yield f"{name} does not work with mmtiny's loops. Use {REPLACED_HOOKS[name]} instead."
        if name == "CheckpointHook" and hook.get("by_epoch", True) and hook.get("interval", -1) > 0:
            yield "CheckpointHook has by_epoch=True, but a run is one epoch. Set by_epoch=False to count steps."
        if name == "CheckpointHook" and hook.get("published_keys"):
            yield "CheckpointHook has published_keys. Omit it: best.pth holds no training state."
        if (
            name == "DetVisualizationHook"
            and hook.get("draw")
            and get_type_name(config.get("visualizer")) == "Visualizer"
        ):
            yield "DetVisualizationHook needs visualizer = dict(type='DetLocalVisualizer', vis_backends=[...])."
        for key in ("monitor", "save_best"):
            if "coco/" in str(hook.get(key)) or "pascal_voc/" in str(hook.get(key)):
                yield f"{name} has {key}={hook[key]!r}, which is not one of mmtiny's metrics. Use 'mAP' or 'mAP50'."


def _find_model_errors(model: dict[str, Any], has_custom_modules: bool) -> Iterator[str]:
    is_dfl = get_type_name(model.get("bbox_head")) in DFL_HEADS
    # A custom head may read any key.
    misspellings_only = has_custom_modules and not is_dfl
    for name, known_keys in (DFL_KEYS if is_dfl else UPSTREAM_KEYS).items():
        path = f"model.{name}"
        yield from _find_unknown_keys(path, model.get(name), known_keys, misspellings_only)
        for stage in STAGES:
            value = _get_value(model, f"{name}.{stage}")
            for section in value if isinstance(value, list) else [value]:
                yield from _find_unknown_keys(f"{path}.{stage}", section, known_keys, misspellings_only)
        if _get_value(model, f"bbox_head.{name}") is not None:
            yield f"The detector overwrites model.bbox_head.{name}. Set {path} instead."
        for section in iter_nested_dicts(model.get(name)):
            yield from _find_nms_errors(path, section)


def _find_nms_errors(path: str, section: dict[str, Any]) -> Iterator[str]:
    if section.get("multi_label") is False:
        yield f"{path} has multi_label=False, but every class of a box is a candidate. Omit it."
    if (nms := section.get("nms")) is None:
        return
    if not isinstance(nms, Mapping) or "iou_threshold" not in nms:
        yield f"{path}.nms is {nms!r}. Use dict(iou_threshold=0.5), or None to disable NMS."
        return
    if nms.get("type", "nms") not in SUPPORTED_NMS_TYPES:
        yield f"{path}.nms.type is {nms['type']!r}, which mmtiny does not implement. Use 'nms'."
    yield from _find_unknown_keys(f"{path}.nms", nms, ("type", "iou_threshold"))
