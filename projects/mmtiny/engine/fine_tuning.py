"""Initializes a network from a checkpoint trained on other data, or from a pretrained backbone."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.config import Config
from torch import Tensor, nn
from torch.nn import functional

from mmtiny.checkpoints.checkpoint import Checkpoint, load_weights
from mmtiny.config.derive import derive_model_config
from mmtiny.config.geometry import get_model_levels
from mmtiny.data.layout.naming import build_label_lookup
from mmtiny.errors import UserError, format_truncated_list
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.models.backbones.classifiers import TimmBackbone
from mmtiny.models.builder import build_model
from mmtiny.utils.logging import logger


class ModelSnapshot(NamedTuple):
    """A network in eval mode, with the config and the preprocessing that a checkpoint of it stores."""

    network: nn.Module
    config: dict[str, Any]
    preprocess: PreprocessConfig


def build_initial_model(checkpoint: Checkpoint, cfg: Config, preprocess: PreprocessConfig) -> ModelSnapshot:
    """The baseline that fine-tuning must improve on.

    It has this run's classes and channels, and the checkpoint's levels and scale.
    """
    cfg = deepcopy(cfg)
    levels = get_model_levels(checkpoint.config["model"])
    derive_model_config(cfg, len(cfg.dataset.classes), preprocess.channels, levels)
    with torch.random.fork_rng():
        network: Any = build_model(cfg.model)
        network.init_weights()
        _copy_weights(checkpoint, network, cfg)
    preprocess = replace(checkpoint.metadata.preprocess, channels=preprocess.channels, pair=preprocess.pair)
    return ModelSnapshot(network.eval(), cfg.to_dict(), preprocess)


def load_pretrained_backbone(network: nn.Module, pretrained: bool | str) -> None:
    """`pretrained` is a file, or True to download timm's weights."""
    backbone = getattr(network, "backbone", None)
    if not isinstance(backbone, TimmBackbone):
        raise UserError(
            "`pretrained` needs a backbone from timm, and this model has none. Omit it; docs/models.md lists the "
            "models that have one."
        )
    backbone.load_pretrained(None if pretrained is True else Path(str(pretrained)))
    logger.info(f"Starting from pretrained {backbone.name} weights.")


def load_finetuning_weights(
    checkpoint: Checkpoint, network: nn.Module, cfg: Config, preprocess: PreprocessConfig
) -> None:
    """Copy the compatible weights into `network`, which may differ only in its classes, channels and levels.

    Classes are matched by name. New classes and levels keep their initial weights.
    """
    skipped_layers = _copy_weights(checkpoint, network, cfg)
    class_indices = _match_class_indices(checkpoint.metadata.classes, cfg.dataset.classes)
    new_classes = [name for index, name in enumerate(cfg.dataset.classes) if index not in class_indices]
    message = f"Starting from {cfg.load_from}."
    if new_classes:
        message += f" New classes: {format_truncated_list(new_classes)}."
    logger.info(message)
    if skipped_layers:
        layer_names = format_truncated_list(sorted(skipped_layers))
        logger.info(f"  The classes differ, so these output layers are reinitialized: {layer_names}.")
    stored_preprocess = checkpoint.metadata.preprocess
    settings = {
        "levels": (get_model_levels(checkpoint.config["model"]), get_model_levels(cfg.model)),
        "image_scale": (stored_preprocess.scale, preprocess.scale),
        "input_size": (stored_preprocess.input_size, preprocess.input_size),
        "dataset.intensity": (stored_preprocess.intensity, preprocess.intensity),
    }
    for key, (stored, current) in settings.items():
        if stored != current:
            logger.info(f"  {key} was {stored} for those weights, and is {current} for this data.")


@torch.no_grad()
def _copy_weights(checkpoint: Checkpoint, network: nn.Module, cfg: Config) -> set[str]:
    """Returns the names of the output layers that keep their initial weights."""
    state_dict = checkpoint.state_dict
    stored_classes = checkpoint.metadata.classes
    load_weights(
        _build_variant(cfg, checkpoint), state_dict, cfg.load_from
    )  # Raises for another architecture.
    class_dependent_keys = _find_resized_keys(state_dict, _build_variant(cfg, checkpoint, extra_classes=1))
    output_keys = _filter_output_keys(state_dict, class_dependent_keys)
    input_keys = _find_resized_keys(state_dict, _build_variant(cfg, checkpoint, extra_channels=1))
    class_indices = _match_class_indices(stored_classes, cfg.dataset.classes)
    skipped_layers = set()
    for key, target in network.state_dict().items():
        if key not in state_dict:
            continue
        source = state_dict[key].to(target.device)
        if key in input_keys:
            target.copy_(_adapt_input_channels(source, target.shape[1]))
        elif key in output_keys and stored_classes != list(cfg.dataset.classes):
            if len(source) == len(stored_classes) and source.shape[1:] == target.shape[1:]:
                target[list(class_indices)] = source[list(class_indices.values())]
            else:
                skipped_layers.add(key.rpartition(".")[0])
        elif source.shape == target.shape:
            target.copy_(source)
    return skipped_layers


def _build_variant(
    cfg: Config, checkpoint: Checkpoint, extra_classes: int = 0, extra_channels: int = 0
) -> nn.Module:
    """The config's network with the checkpoint's levels, and its class and channel counts plus the extras."""
    cfg = deepcopy(cfg)
    num_classes = len(checkpoint.metadata.classes) + extra_classes
    channels = checkpoint.metadata.preprocess.channels + extra_channels
    derive_model_config(cfg, num_classes, channels, get_model_levels(checkpoint.config["model"]))
    return build_model(cfg.model)


def _find_resized_keys(state_dict: dict[str, Tensor], variant: nn.Module) -> set[str]:
    return {key for key, tensor in variant.state_dict().items() if tensor.shape != state_dict[key].shape}


def _filter_output_keys(state_dict: dict[str, Tensor], keys: set[str]) -> set[str]:
    """Some hidden widths also depend on the class count, but only an output layer has a kernel and a bias."""
    layers = {key.removesuffix(".bias") for key in keys if key.endswith(".bias")}
    output_layers = [layer for layer in layers if state_dict[f"{layer}.weight"].ndim > 1]
    return {f"{layer}.{name}" for layer in output_layers for name in ("weight", "bias")}


def _match_class_indices(stored_classes: Sequence[str], classes: Sequence[str]) -> dict[int, int]:
    """Map each index in `classes` to the index of the same name in `stored_classes`, if there is one."""
    find_label = build_label_lookup(stored_classes)
    stored_indices = (find_label(name, -1) for name in classes)
    return {index: stored_index for index, stored_index in enumerate(stored_indices) if stored_index >= 0}


def _adapt_input_channels(weight: Tensor, in_channels: int) -> Tensor:
    """Resize a first layer's weight so that its response to a grayscale image is unchanged."""
    if (
        min(weight.shape[1], in_channels) >= 3
    ):  # Keep the RGB weights, and zero-initialize additional channels.
        return functional.pad(weight, (0, 0, 0, 0, 0, in_channels - weight.shape[1]))
    if weight.shape[1] == in_channels:
        return weight
    return weight.sum(1, keepdim=True).expand(-1, in_channels, -1, -1) / in_channels
