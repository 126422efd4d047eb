"""Resuming an interrupted run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from mmengine.config import Config
from mmengine.dist import barrier

from mmtiny.checkpoints.checkpoint import Checkpoint
from mmtiny.checkpoints.metadata import ModelMetadata
from mmtiny.checkpoints.work_dir import WorkDirectory
from mmtiny.config.redaction import redact_config
from mmtiny.engine.runner import TinyRunner
from mmtiny.errors import UserError
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.utils.distributed import is_main_process
from mmtiny.utils.logging import logger

# The config keys that must not change on resuming. The budget and the hardware may change.
FIXED_SETTINGS = ("model", "recipe", "batch_size", "input_size", "crop_size", "optim_wrapper", "randomness")
MAX_VALUE_LENGTH = 60


@dataclass
class ResumePoint:
    """A checkpoint with training state, loaded from `source`."""

    source: Path
    checkpoint: Checkpoint
    state: dict[str, Any]

    @classmethod
    def find(cls, resume: bool | Path, work_directory: WorkDirectory) -> Self | None:
        """None for a new run, and for one that was killed before its first checkpoint."""
        if isinstance(resume, Path):
            source = resume
        elif resume and work_directory.last_checkpoint.exists():
            source = work_directory.last_checkpoint
        else:
            return None
        checkpoint = Checkpoint.load(source)
        if checkpoint.training_state is None:
            raise UserError(
                f"{source} holds weights only. Resume from last.pth, or fine-tune it with `weights`."
            )
        return cls(source, checkpoint, checkpoint.training_state)

    @property
    def has_started(self) -> bool:
        """False if the run stopped before its first step and the validation of its initial weights."""
        return bool(self.checkpoint.step or self.state["history"]["val"])

    def restore_batch_size(self, cfg: Config, overrides: Mapping[str, Any]) -> None:
        """For a built-in config, whose batch size may differ between versions of mmtiny."""
        stored_config = self.checkpoint.config
        if "batch_size" not in overrides and cfg.batch_size != stored_config["batch_size"]:
            cfg.batch_size = stored_config["batch_size"]
            if "train_dataloader.batch_size" not in overrides:
                cfg.train_dataloader.batch_size = stored_config["train_dataloader"]["batch_size"]

    def restore_preprocess(self, preprocess: PreprocessConfig) -> PreprocessConfig:
        """`preprocess` with the stored values of the fields that other versions of mmtiny derive differently."""
        stored = self.checkpoint.metadata.preprocess
        return replace(
            preprocess,
            window=stored.window,
            gsd_range=stored.gsd_range,
            pixel_size_plane=stored.pixel_size_plane,
        )

    def validate_same_settings(self, cfg: Config, metadata: ModelMetadata) -> None:
        config = redact_config(cfg.to_dict())
        stored_metadata = self.checkpoint.metadata
        comparisons = {
            **{key: (config.get(key), self.checkpoint.config.get(key)) for key in FIXED_SETTINGS},
            "classes": (metadata.classes, stored_metadata.classes),
            "preprocessing": (metadata.preprocess, stored_metadata.preprocess),
            "training images": (metadata.train_hashes, stored_metadata.train_hashes),
        }
        changes = [
            _format_change(name, current, stored)
            for name, (current, stored) in comparisons.items()
            if current != stored
        ]
        if changes:
            raise UserError(
                f"Cannot resume from {self.source}, which was trained with other settings: {', '.join(changes)}. "
                "Pass the run's config.py as the model, or fine-tune with `weights`."
            )

    def restore_runner(self, runner: TinyRunner) -> bool:
        """Load the training state into `runner`. Returns whether any training remains."""
        train_hash = runner.split_hashes["train"]
        if self.state.get("split_hashes", {}).get("train", train_hash) != train_hash:
            raise UserError(
                f"Cannot resume from {self.source}: the annotations of the train split have changed. "
                "Restore them, or fine-tune that checkpoint with `weights` and another `work_dir`."
            )
        runner.restore_state(self.checkpoint, self.state, self.source)
        # After early stopping, progress is below 1, and only a different budget continues the run.
        is_budget_exhausted = runner.budget.progress >= 1 or runner.budget.has_same_limit(
            self.state["budget"]
        )
        if self.state["finished"] and is_budget_exhausted and runner.checkpoint_hook.best_metrics:
            logger.info("That run has finished. Pass a larger budget to continue training.")
            return False
        logger.info(f"Resuming {self.source} at step {runner.iter}.")
        return True

    def update_best_metrics(self, runner: TinyRunner) -> None:
        """Evaluate best.pth again, unless the val split is known to be the one that selected it."""
        is_unchanged = self.state.get("split_hashes", {}).get("val") == runner.split_hashes["val"]
        if not runner.checkpoint_hook.best_metrics or (is_unchanged and runner.val_split == "val"):
            return
        path = runner.work_directory.best_checkpoint
        metrics = runner.val_loop.evaluate_checkpoint(path, runner.val_split, runner.val_loop.images)
        barrier()
        if metrics["mAP"] != runner.checkpoint_hook.best_metrics["mAP"]:
            logger.info(f"{path} has mAP {metrics['mAP']:.3f} on the current {runner.val_split} split.")
        if is_main_process() and runner.val_split == "val":
            replace(Checkpoint.load(path), val_metrics=metrics).save(path)
        runner.checkpoint_hook.best_metrics = metrics


def _format_change(name: str, current: Any, stored: Any) -> str:
    values = f"now {current!r}, was {stored!r}"
    return f"{name} ({values})" if len(values) <= MAX_VALUE_LENGTH else name
