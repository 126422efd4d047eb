"""`info` and `list_models`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmtiny.apis.arguments import StrPath, build_overrides
from mmtiny.errors import UserError
from mmtiny.zoo import configs
from mmtiny.zoo.weights import list_pretrained_weights, locate_weights

if TYPE_CHECKING:
    from mmengine.config import Config

# VEDAI's class count, for which the AID-YOLO paper reports all model sizes.
DEFAULT_NUM_CLASSES = 8


def info(
    model: StrPath,
    data: StrPath | None = None,
    *,
    cfg_options: Mapping[str, Any] | None = None,
    **dataset: Any,
) -> dict[str, Any]:
    """Count a model's parameters and GFLOPs.

    Args:
        model: A name from `list_models`, a config file or a checkpoint.
        data: Supplies the class and channel counts. By default they are the config's, or else 8 and 3.
        cfg_options: Config overrides by dotted key.
        **dataset: Keys of the config's `dataset`, such as `labels` and `modality`.

    Returns:
        `params` and `gflops` of the fused model, `training_params`, `input_size`, `input_channels` and `classes`.
    """
    from mmtiny.checkpoints.checkpoint import Checkpoint
    from mmtiny.config.loader import load_config
    from mmtiny.inference.loader import detect_export_format
    from mmtiny.models.builder import build_model
    from mmtiny.models.complexity import REFERENCE_SIZE, count_gflops, count_parameters
    from mmtiny.models.fusion import fuse_model

    if detect_export_format(Path(model)):
        raise UserError(
            f"{model} is an export. Pass its checkpoint; `mmtiny test` also reports an export's size."
        )
    if locate_weights(model).suffix == ".pth":
        checkpoint = Checkpoint.load(Path(model))
        network = checkpoint.build_model(model)
        num_classes = len(checkpoint.metadata.classes)
        input_channels = checkpoint.metadata.preprocess.channels
        input_size = checkpoint.metadata.preprocess.input_size or REFERENCE_SIZE
    else:
        cfg = load_config(model, overrides=build_overrides(cfg_options, data, dataset))
        num_classes, input_channels = _resolve_model_config(cfg, has_data=data is not None)
        input_size = cfg.input_size or REFERENCE_SIZE
        network = build_model(cfg.model)
    fused_network = fuse_model(network)
    return {
        "params": count_parameters(fused_network),
        "training_params": count_parameters(network),
        "gflops": count_gflops(fused_network, input_channels, input_size),
        "input_size": input_size,
        "input_channels": input_channels,
        "classes": num_classes,
    }


def _resolve_model_config(cfg: Config, has_data: bool) -> tuple[int, int]:
    """Complete `cfg.model` in place, and return its class count and input channel count."""
    from mmtiny.config.dataset import get_input_channels, load_config_dataset
    from mmtiny.config.derive import derive_model_config
    from mmtiny.config.geometry import fit_geometry
    from mmtiny.data.options import DataOptions

    options = DataOptions.from_layers(cfg.dataset)
    if has_data:
        dataset = load_config_dataset(cfg)
        num_classes = len(dataset.classes)
        data_channels = get_input_channels(dataset, options)
        levels = fit_geometry(cfg, dataset.get_training_images()).levels
    else:
        num_classes = len(options.classes) if options.classes else DEFAULT_NUM_CLASSES
        data_channels = 4 if options.modality == "fused" else 3
        levels = None
    input_channels = cfg.input_channels or data_channels
    derive_model_config(cfg, num_classes, input_channels, levels)
    return num_classes, input_channels


def list_models() -> dict[str, dict[str, str]]:
    """List the names that commands accept.

    Returns:
        A description by name under each of `models`, `ablations`, `recipes`, `configs`, `studies` and `weights`.
    """
    paths_by_category = {
        "models": configs.list_base_configs("models"),
        "ablations": configs.list_base_configs("ablations"),
        "recipes": configs.list_base_configs("schedules"),
        "configs": configs.list_experiment_configs(),
        "studies": configs.list_study_configs(),
    }
    catalog = {
        category: {name: configs.read_config_summary(path) for name, path in paths.items()}
        for category, paths in paths_by_category.items()
    }
    catalog["weights"] = {
        name: _read_model_card_summary(path) for name, path in list_pretrained_weights().items()
    }
    return catalog


def _read_model_card_summary(weights: Path) -> str:
    """The summary is the third line of the model card, after the title and a blank line."""
    return weights.with_suffix(".md").read_text(encoding="utf-8").splitlines()[2]
