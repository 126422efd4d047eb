"""The default hooks, which configs/_base_/runtime.py lists in `default_hooks`."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from mmengine.config import Config
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.model import revert_sync_batchnorm
from torch import Tensor, nn

from mmtiny.checkpoints.checkpoint import load_weights
from mmtiny.errors import UserError
from mmtiny.registry import HOOKS
from mmtiny.utils.files import write_json
from mmtiny.utils.logging import Progress, logger
from mmtiny.visualization.plots import plot_training_curves

if TYPE_CHECKING:
    from mmtiny.engine.runner import TinyRunner

HISTORY_VERSION = 1
# The rows of "train" and "val".
type History = dict[str, list[dict[str, float]]]


def compute_lr_factor(progress: float, warmup: float, decay_from: float, final_ratio: float) -> float:
    """Linear warmup from 0 until `warmup`, times linear decay from `decay_from` to `final_ratio` at the end.

    `progress`, `warmup` and `decay_from` are fractions of the run.
    """
    warmup_factor = min(progress / warmup, 1) if warmup else 1
    decay_progress = max(progress - decay_from, 0) / max(1 - decay_from, 1e-9)
    return warmup_factor * (1 - (1 - final_ratio) * decay_progress)


@HOOKS.register_module()
class LRScheduleHook(Hook):
    """Sets the learning rate, and during warmup the momentum, from the run's progress and `lr_schedule`."""

    priority = "VERY_HIGH"

    def before_train_iter(self, runner: TinyRunner, **_: Any) -> None:
        schedule = runner.cfg.lr_schedule
        optimizer = runner.optim_wrapper.optimizer
        budget = runner.budget
        # An offset of half a step gives the first step a nonzero learning rate.
        progress = budget.progress + (0 if budget.seconds else 0.5 / budget.steps)
        factor = compute_lr_factor(progress, schedule.warmup, schedule.decay_from, schedule.final_ratio)
        warmup_weight = max(1 - progress / schedule.warmup, 0) if schedule.warmup else 0
        for group in optimizer.param_groups:
            initial_lr = schedule.get("warmup_bias_lr", 0) if group["kind"] == "biases" else 0
            lr = optimizer.defaults["lr"] * factor + initial_lr * warmup_weight
            group["lr"] = lr * group.get("lr_mult", 1)
            if "warmup_momentum" in schedule and "momentum" in group:
                base_momentum = optimizer.defaults["momentum"]
                group["momentum"] = (
                    base_momentum * (1 - warmup_weight) + schedule.warmup_momentum * warmup_weight
                )


@HOOKS.register_module()
class ProgressEMAHook(Hook):
    """Owns `ema_model`, the exponential moving average of the weights, which is validated and saved.

    Args:
        window: The averaging window as a fraction of the steps so far, so that it suits any run length.
        max_steps: The maximum window, in steps.
    """

    priority = "HIGH"

    def __init__(self, window: float = 0.05, max_steps: int = 10_000) -> None:
        self.window = window
        self.max_steps = max_steps

    def attach_network(self, network: nn.Module) -> None:
        self.ema_model = revert_sync_batchnorm(deepcopy(network)).eval().requires_grad_(False)

    def state_dict(self) -> dict[str, Tensor]:
        """Stored as a checkpoint's `state_dict`."""
        return self.ema_model.state_dict()

    def load_state_dict(self, state: dict[str, Tensor], source: Path) -> None:
        """`source` is the checkpoint path, for error messages."""
        load_weights(self.ema_model, state, source)

    def before_train(self, runner: TinyRunner) -> None:
        self.ema_tensors = _get_float_tensors(self.ema_model)
        self.network_tensors = _get_float_tensors(runner.network)

    @torch.no_grad()
    def after_train_iter(self, runner: TinyRunner, **_: Any) -> None:
        window_steps = min(1 + self.window * runner.iter, self.max_steps)
        torch._foreach_lerp_(self.ema_tensors, self.network_tensors, 1 / window_steps)


def _get_float_tensors(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


@HOOKS.register_module()
class HistoryHook(Hook):
    """Records losses and metrics in `history`, history.json, curves.png and the visualizer's backends.

    Args:
        points: The number of loss values that a run records.
    """

    def __init__(self, points: int = 200) -> None:
        self.point_count = points
        self.pending_losses: dict[str, list[Tensor]] = defaultdict(list)
        self.last_record_progress = 0.0
        self.history: History = {"train": [], "val": []}

    def state_dict(self) -> History:
        return self.history

    def load_state_dict(self, state: History) -> None:
        self.history = state

    def after_train_iter(self, runner: TinyRunner, outputs: dict[str, Tensor], **_: Any) -> None:
        for name, value in outputs.items():
            self.pending_losses[name].append(value)
        if runner.budget.progress < min(self.last_record_progress + 1 / self.point_count, 1):
            return
        means = {name: torch.stack(values).mean().item() for name, values in self.pending_losses.items()}
        # A check at every step would synchronize with the GPU.
        if not math.isfinite(means["loss"]):
            raise UserError(
                f"The loss is {means['loss']}, so training stops; the saved checkpoints precede it. "
                "Lower optim_wrapper.optimizer.lr, or train with `amp=False`."
            )
        lr = runner.optim_wrapper.optimizer.param_groups[0]["lr"]
        self._append_row(runner, "train", means | {"lr": lr})
        self.pending_losses.clear()
        self.last_record_progress = runner.budget.progress

    def after_val_epoch(self, runner: TinyRunner, metrics: dict[str, Any]) -> None:
        names = ("mAP", "mAP50", "precision", "recall", "images", *runner.val_loop.custom_metric_names)
        self._append_row(runner, "val", {name: metrics[name] for name in names})
        self._write_history(runner)

    def after_train(self, runner: TinyRunner) -> None:
        if not runner.train_loop.is_finished:
            self._write_history(runner)

    def _append_row(self, runner: TinyRunner, stage: str, values: dict[str, float]) -> None:
        step = runner.budget.step
        row = {"step": step, "seconds": round(runner.budget.elapsed, 2), **values}
        self.history[stage].append(row)
        runner.visualizer.add_scalars({f"{stage}/{name}": value for name, value in values.items()}, step)
        runner.logger.info(f"{stage} {row}")

    @master_only
    def _write_history(self, runner: TinyRunner) -> None:
        content = {"version": HISTORY_VERSION, **self.history, "seconds": runner.train_loop.seconds}
        write_json(runner.work_directory.history_file, content, indent=1)
        plot_training_curves(self.history, runner.work_directory.curves_file)


@HOOKS.register_module()
class ProgressHook(Hook):
    """Shows the progress, the remaining time, the loss and each validation's mAP."""

    priority = "LOW"

    def before_train(self, runner: TinyRunner) -> None:
        self.progress_bar = runner.exit_stack.enter_context(Progress("Training"))
        self.start_time = time.monotonic()
        self.initial_progress = runner.budget.progress

    def after_train_iter(self, runner: TinyRunner, **_: Any) -> None:
        budget = runner.budget
        if budget.seconds:
            remaining_seconds = budget.seconds - budget.elapsed
        else:
            completed_fraction = max(budget.progress - self.initial_progress, 1e-9)
            remaining_seconds = (
                (time.monotonic() - self.start_time) / completed_fraction * (1 - budget.progress)
            )
        detail = f"step {budget.step}"
        if rows := runner.history_hook.history["train"]:
            detail += f"  loss {rows[-1]['loss']:.3f}"
        self.progress_bar.update(budget.progress, detail, remaining_seconds)

    def after_val_epoch(self, runner: TinyRunner, metrics: dict[str, Any]) -> None:
        logger.info(
            f"Step {runner.budget.step}: {runner.val_split} mAP50 {metrics['mAP50']:.3f}, mAP {metrics['mAP']:.3f}"
        )


@HOOKS.register_module()
class AtomicCheckpointHook(Hook):
    """Writes best.pth at each new best val mAP, and last.pth every `seconds`, at validations and at the end.

    Attributes:
        best_metrics: The metrics of best.pth.
        score_threshold: The threshold with the best F1 in the last validation.
    """

    priority = "VERY_LOW"

    def __init__(self, seconds: float = 60) -> None:
        self.interval_seconds = seconds
        self.last_save_time = time.monotonic()
        self.best_metrics: dict[str, Any] | None = None
        self.score_threshold: float | None = None

    def state_dict(self) -> dict[str, Any]:
        """`best_metrics` is stored in best.pth, and `score_threshold` in every checkpoint's metadata."""
        return {"best_metrics": self.best_metrics, "score_threshold": self.score_threshold}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_metrics = state["best_metrics"]
        self.score_threshold = state["score_threshold"]

    def after_train_iter(self, runner: TinyRunner, **_: Any) -> None:
        if time.monotonic() - self.last_save_time >= self.interval_seconds:
            self._save_last_checkpoint(runner)

    def after_val_epoch(self, runner: TinyRunner, metrics: dict[str, Any]) -> None:
        # The test split must select neither the checkpoint nor the score threshold.
        is_test = runner.val_split == "test"
        self.score_threshold = None if is_test else metrics["score_threshold"]
        if is_test or self.best_metrics is None or metrics["mAP"] >= self.best_metrics["mAP"]:
            self.best_metrics = metrics
            # A run that is killed after writing best.pth must be resumable.
            if not runner.work_directory.last_checkpoint.exists():
                self._save_last_checkpoint(runner)
            runner.save_best_checkpoint()
        if runner.budget.progress < 1:
            self._save_last_checkpoint(runner)

    def after_train(self, runner: TinyRunner) -> None:
        self._save_last_checkpoint(runner)

    def _save_last_checkpoint(self, runner: TinyRunner) -> None:
        path = runner.work_directory.last_checkpoint
        runner.save_checkpoint(str(path.parent), path.name)
        self.last_save_time = time.monotonic()


BUILTIN_HOOKS = {
    "param_scheduler": LRScheduleHook,
    "ema": ProgressEMAHook,
    "history": HistoryHook,
    "logger": ProgressHook,
    "checkpoint": AtomicCheckpointHook,
}


def has_custom_hooks(hooks: Iterable[Hook]) -> bool:
    return any(type(hook) not in BUILTIN_HOOKS.values() for hook in hooks)


def resolve_default_hooks(cfg: Config) -> dict[str, Any]:
    """The runner's `default_hooks`. A stock logger or checkpoint hook runs in addition to mmtiny's."""
    hooks = deepcopy(cfg.default_hooks.to_dict())
    for name in ("logger", "checkpoint"):
        builtin_type = BUILTIN_HOOKS[name]
        hook = hooks.get(name)
        if hook and not issubclass(HOOKS.get(hook["type"]) or Hook, builtin_type):
            inherited_options = {"seconds": hook.pop("seconds")} if "seconds" in hook else {}
            hooks[f"mmtiny_{name}"] = {"type": builtin_type.__name__, **inherited_options}
    builtin_names = {hook_type.__name__ for hook_type in BUILTIN_HOOKS.values()}
    has_other_defaults = any(hook and hook.get("type") not in builtin_names for hook in hooks.values())
    disabled_names = ["sampler_seed"]
    if not cfg.custom_hooks and not has_other_defaults:
        # These fill the message hub, which synchronizes with the device at each step. mmtiny's hooks do not read it.
        disabled_names += ["runtime_info", "timer"]
    return dict.fromkeys(disabled_names) | hooks
