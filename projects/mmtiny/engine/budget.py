"""Tracks the progress of a run under a step budget or a time budget."""

import time
from typing import Any

VALIDATION_TIME_FRACTION = 0.1
MAX_VALIDATIONS = 10
# The margin on the estimated time of the final evaluation.
SAFETY_FACTOR = 1.25
SHUTDOWN_SECONDS = 3.0
MAX_FIRST_STEP_PROGRESS = 0.01


class Budget:
    """A number of optimizer steps, or a wall time that covers the whole run.

    Args:
        steps: The step budget, used if `seconds` is None.
        seconds: The time budget.
        steps_between_validations: None evaluates only after the last step, also under a time budget.
        start_time: The `time.monotonic()` at which the command started.

    Attributes:
        progress: From 0 to 1. It drives the learning rate and augmentation schedules.
        validation_seconds: The duration of one validation: estimated at first, then measured.
        final_validation_cost: The evaluation time after the last step, in units of `validation_seconds`.
    """

    def __init__(
        self, steps: int, seconds: float | None, steps_between_validations: int | None, start_time: float
    ) -> None:
        self.steps = steps
        self.seconds = seconds
        self.steps_between_validations = steps_between_validations
        self.start_time = start_time
        self.step = 0
        self.progress = 0.0
        self.validation_seconds = 0.0
        self.final_validation_cost = 1.0
        self._last_validation_progress = 0.0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start_time

    def estimate_total_steps(self) -> int:
        """Exact under a step budget, and once a time budget is exhausted."""
        if self.seconds is None or not self.progress:
            return self.steps
        if self.progress >= 1:
            return self.step
        return max(round(self.step / self.progress), self.step + 1)

    def get_progress_at(self, step: int) -> float:
        """For a prefetching data loader: exact under a step budget, else the current progress."""
        return self.progress if self.seconds else min(step / self.steps, 1.0)

    def advance(self, step_seconds: float) -> None:
        """Count a step. Under a time budget, progress grows by its fraction of the remaining training time."""
        self.step += 1
        if self.seconds is None:
            self.progress = self.get_progress_at(self.step)
            return
        remaining_seconds = self.seconds - self.elapsed - self._estimate_reserved_seconds() - SHUTDOWN_SECONDS
        if remaining_seconds < step_seconds:
            self.progress = 1.0
            return
        fraction = step_seconds / (remaining_seconds + step_seconds)
        if self.step == 1:  # It includes kernel tuning and compilation, which must not consume the warmup.
            fraction = min(fraction, MAX_FIRST_STEP_PROGRESS)
        self.progress += (1 - self.progress) * fraction

    def is_validation_due(self) -> bool:
        """For intermediate validations. The training loop always validates after the last step."""
        if self.steps_between_validations is None:
            return False
        if self.seconds is None:
            return self.step % self.steps_between_validations == 0
        interval = 1 / self._plan_validation_count()
        return self._last_validation_progress + interval <= self.progress < 1 - interval / 2

    def record_validation(self, seconds: float) -> None:
        self.validation_seconds = seconds
        self._last_validation_progress = self.progress

    def _estimate_reserved_seconds(self) -> float:
        """The time of the remaining intermediate validations and the final evaluation."""
        remaining_count = self._plan_validation_count() * (1 - self._last_validation_progress)
        intermediate_count = max(round(remaining_count - 1), 0)
        return self.validation_seconds * (intermediate_count + SAFETY_FACTOR * self.final_validation_cost)

    def _plan_validation_count(self) -> int:
        if self.steps_between_validations is None:
            return 1
        count = VALIDATION_TIME_FRACTION * (self.seconds or 0) / max(self.validation_seconds, 1e-3)
        return min(max(round(count), 1), MAX_VALIDATIONS)

    def has_same_limit(self, state: dict[str, Any]) -> bool:
        """Whether the `state_dict` `state` was saved under the same step or time budget."""
        return state["limit"] == self.state_dict()["limit"]

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "progress": self.progress,
            "elapsed": self.elapsed,
            "validated_at": self._last_validation_progress,
            "limit": [self.seconds, None if self.seconds else self.steps],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The elapsed time is carried over. Under a different budget, progress is recomputed for it."""
        self.step = state["step"]
        self.start_time -= state["elapsed"]
        if self.has_same_limit(state):
            self.progress = state["progress"]
            self._last_validation_progress = state["validated_at"]
        else:
            progress = state["elapsed"] / self.seconds if self.seconds else self.step / self.steps
            self.progress = min(progress, 1.0)
            self._last_validation_progress = self.progress
