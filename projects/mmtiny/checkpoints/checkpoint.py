"""The checkpoint file: self-contained, with only tensors and builtin types."""

import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import msgspec
import torch
from torch import Tensor, nn

from mmtiny.checkpoints.metadata import DEFAULT_SCORE_THRESHOLD, ModelMetadata
from mmtiny.checkpoints.stored_keys import to_field_names, to_stored_keys
from mmtiny.config.migrations import CHECKPOINT_VERSION, OLDEST_CHECKPOINT_VERSION, migrate_checkpoint
from mmtiny.config.redaction import redact_config
from mmtiny.errors import UserError, validate_format_version
from mmtiny.models.builder import build_model, build_stored_model
from mmtiny.utils.files import open_atomic
from mmtiny.zoo.weights import list_pretrained_weights, locate_weights

CHECKPOINT_FORMAT_NAME = "mmtiny-checkpoint"
# The fields of `ModelMetadata` that a checkpoint stores, as top-level keys.
METADATA_FIELDS = (
    "classes",
    "preprocess",
    "train_hashes",
    "inherited_hashes",
    "score_threshold",
    "perceptual_hashes",
)


@dataclass
class Checkpoint:
    """The content of a best.pth or last.pth.

    Attributes:
        config: The resolved config. Paths are removed on saving.
        metadata: Only its `METADATA_FIELDS` are saved; the others follow from `config`.
        state_dict: The EMA weights, unfused.
        step: The number of optimizer steps that produced the weights.
        val_metrics: The validation metrics of the weights; only in best.pth.
        training_state: The state needed to resume training; only in last.pth.
    """

    config: dict[str, Any]
    metadata: ModelMetadata
    state_dict: dict[str, Any]
    step: int = 0
    val_metrics: dict[str, Any] | None = None
    training_state: dict[str, Any] | None = None

    def save(self, path: Path) -> None:
        """Write the file atomically. Non-finite weights raise UserError and leave `path` unchanged."""
        if not all(tensor.isfinite().all() for tensor in self.state_dict.values()):
            raise UserError(
                f"The weights are not finite at step {self.step}, so {path} was not updated. "
                "Lower optim_wrapper.optimizer.lr, or train with `amp=False`."
            )
        metadata = {name: getattr(self.metadata, name) for name in METADATA_FIELDS}
        content = {
            "format": CHECKPOINT_FORMAT_NAME,
            "version": CHECKPOINT_VERSION,
            "config": redact_config(self.config),
            **metadata,
            "preprocess": asdict(self.metadata.preprocess),
            "state_dict": self.state_dict,
            "step": self.step,
            "val_metrics": self.val_metrics,
            "training_state": self.training_state,
        }
        with open_atomic(path) as file:
            torch.save(to_stored_keys(content), file)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a checkpoint file, or the pretrained weights that `path` names."""
        content = _read_archive(locate_weights(path))
        if not isinstance(content, dict) or content.get("format") != CHECKPOINT_FORMAT_NAME:
            raise UserError(
                f"{path} is not an mmtiny checkpoint. Use the best.pth or last.pth of `mmtiny train`."
            )
        validate_format_version(path, content.get("version"), CHECKPOINT_VERSION)
        if content["version"] < OLDEST_CHECKPOINT_VERSION:
            raise UserError(
                f"{path} has the unreleased format version {content['version']}. Train the model again."
            )
        try:
            if content["version"] < CHECKPOINT_VERSION:
                content = migrate_checkpoint(content)
            return cls._from_content(to_field_names(content))
        except (msgspec.ValidationError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is corrupt: {error}. Use another copy.") from None

    @classmethod
    def _from_content(cls, content: dict[str, Any]) -> Self:
        metadata = {name: content[name] for name in METADATA_FIELDS if name in content}
        metadata["score_threshold"] = metadata.get("score_threshold") or DEFAULT_SCORE_THRESHOLD
        return msgspec.convert(content | {"metadata": metadata}, cls)

    def build_model(self, source: object, model_config: dict[str, Any] | None = None) -> nn.Module:
        """Build the detector in eval mode, and load the weights.

        Args:
            source: Names the checkpoint in error messages.
            model_config: Replaces the stored model config, which may use only allowlisted module types.
        """
        stored_config = self.config.get("model", {})
        model = build_model(model_config) if model_config else build_stored_model(stored_config, source)
        load_weights(model, self.state_dict, source)
        return model.eval()


def load_weights(model: nn.Module, state_dict: dict[str, Tensor], source: object) -> None:
    """Load `state_dict` strictly. A missing, unexpected or misshapen tensor raises UserError."""
    mismatches = _get_shapes(model.state_dict()).items() ^ _get_shapes(state_dict).items()
    if names := sorted({name for name, _ in mismatches}):
        raise UserError(
            f"{source} does not fit this network: {len(names)} tensors differ, such as {names[0]}. "
            "Use the model or config that it was trained with."
        )
    model.load_state_dict(state_dict)


def _get_shapes(state_dict: dict[str, Any]) -> dict[str, torch.Size | None]:
    return {name: getattr(value, "shape", None) for name, value in state_dict.items()}


def _read_archive(path: Path) -> Any:
    if not path.is_file():
        raise UserError(
            f"{path}: no such checkpoint. Pass the best.pth or last.pth of a training run, "
            f"or the name of pretrained weights: {', '.join(list_pretrained_weights())}."
        )
    try:
        # torch does not verify the archive's checksums, and would load corrupt weights.
        with zipfile.ZipFile(path) as archive:
            if corrupt_member := archive.testzip():
                raise zipfile.BadZipFile(corrupt_member)
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A corrupt archive raises many exception types.
        raise UserError(
            f"{path} is corrupt, or contains more than tensors and builtin types ({type(error).__name__}). "
            "Use the best.pth or last.pth of `mmtiny train`."
        ) from error
