"""Building predictors from PyTorch models and checkpoints."""

import math
from collections.abc import Sequence
from copy import replace
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmtiny.checkpoints.checkpoint import Checkpoint
from mmtiny.checkpoints.metadata import ModelMetadata
from mmtiny.config.derive import derive_model_config
from mmtiny.config.geometry import get_model_levels
from mmtiny.config.loader import apply_overrides, load_config
from mmtiny.inference.backends.pytorch import build_torch_backend
from mmtiny.inference.predictor import Predictor
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.ops.nms import PostprocessConfig

# The keys of the config's `dataset` that apply to any dataset; the others describe the training data.
MODEL_DATASET_KEYS = ("modality", "pair", "skip_classes", "ignore_classes", "split_seed")


def build_predictor(model: Any, classes: Sequence[str], preprocess: PreprocessConfig) -> Predictor:
    """Build a predictor on a fused copy of the detector `model`."""
    return _build_predictor_from_metadata(model, ModelMetadata(list(classes), preprocess))


def load_network(
    weights: Path, config: str | Path | None, overrides: dict[str, Any]
) -> tuple[Checkpoint, Any]:
    """Return the checkpoint and its detector, built from `config` or else from the stored config."""
    checkpoint = Checkpoint.load(weights)
    if config is None:
        cfg = Config(checkpoint.config)
        apply_overrides(cfg, overrides)
        checkpoint.config = cfg.to_dict()
        return checkpoint, checkpoint.build_model(weights)
    cfg = load_config(config, overrides=overrides)
    metadata = checkpoint.metadata
    levels = get_model_levels(checkpoint.config.get("model", {}))
    derive_model_config(cfg, len(metadata.classes), metadata.preprocess.channels, levels)
    return checkpoint, checkpoint.build_model(weights, cfg.model)


def load_checkpoint(weights: Path, config: str | Path | None, overrides: dict[str, Any]) -> Predictor:
    checkpoint, model = load_network(weights, config, overrides)
    dataset_config = checkpoint.config.get("dataset", {})
    metadata = replace(
        checkpoint.metadata,
        model_name=checkpoint.config.get("model_name"),
        dataset={key: dataset_config.get(key) for key in MODEL_DATASET_KEYS},
        # The threshold is the exact score of one detection, which another backend's rounding could drop.
        score_threshold=math.floor(checkpoint.metadata.score_threshold * 1000) / 1000,
    )
    return _build_predictor_from_metadata(model, metadata)


def _build_predictor_from_metadata(model: Any, metadata: ModelMetadata) -> Predictor:
    """Complete `metadata` with the fields that follow from the model."""
    metadata = replace(
        metadata,
        postprocess=PostprocessConfig.from_test_cfg(model.test_cfg),
        oriented=getattr(model.data_preprocessor, "shapes", None) == "oriented",
    )
    return Predictor(build_torch_backend(model, metadata))
