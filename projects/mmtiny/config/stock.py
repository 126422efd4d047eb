"""Adapts a complete MMDetection or MMYOLO config for training with mmtiny."""

from typing import Any

from mmtiny.config.validation import get_type_name
from mmtiny.utils.config_tree import iter_nested_dicts

STOCK_PREPROCESSORS = ("DetDataPreprocessor", "YOLOv5DetDataPreprocessor", "PPYOLOEDetDataPreprocessor")
STOCK_RETAINED_KEYS = ("model", "custom_imports", "work_dir", "randomness")
# A stock config has none of these keys, so the user added them.
MMTINY_KEYS = (
    "dataset", "recipe", "preset", "lr_schedule", "amp", "input_size", "crop_size", "min_crop_size",
    "image_scale", "input_channels", "custom_metrics", "cache_gb",
)  # fmt: skip
# The dropped keys that the log message lists.
REPORTED_KEYS = (
    "train_dataloader", "val_dataloader", "test_dataloader", "train_pipeline", "test_pipeline", "batch_size",
    "val_evaluator", "test_evaluator", "train_cfg", "optim_wrapper", "param_scheduler", "auto_scale_lr",
    "default_hooks", "custom_hooks", "visualizer", "log_processor", "env_cfg", "load_from",
)  # fmt: skip


def adapt_stock_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config with mmtiny's data preprocessor and `replaced_keys`; unchanged if its model is not stock."""
    model = config["model"]
    preprocessor = model.get("data_preprocessor")
    if get_type_name(preprocessor) not in STOCK_PREPROCESSORS:
        return config
    model["data_preprocessor"] = {
        "type": "mmtiny.NormalizingPreprocessor",
        "mean": preprocessor.get("mean"),
        "std": preprocessor.get("std"),
        "bgr": not preprocessor.get("bgr_to_rgb", False),
        "shapes": "masks" if any(node.get("mask_head") for node in iter_nested_dicts(model)) else "boxes",
    }
    if config.get("default_scope") in ("mmdet", "mmyolo"):
        model.setdefault("_scope_", config["default_scope"])
    replaced_keys = ["model.data_preprocessor"]
    if "dataset" in config.get("train_dataloader", {}):
        replaced_keys += [key for key in REPORTED_KEYS if config.get(key)]
        config = {key: value for key, value in config.items() if key in STOCK_RETAINED_KEYS + MMTINY_KEYS}
    return {
        "preset": "mmdet",
        "min_crop_size": 256,
        "input_channels": 3,
        **config,
        "replaced_keys": replaced_keys,
    }
