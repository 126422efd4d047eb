"""The training loop, which runs until its `Budget` is exhausted."""

import itertools
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from mmengine.dist import all_reduce
from mmengine.runner import BaseLoop
from torch.distributed import get_backend, new_group
from torch.utils.data import DataLoader

from mmtiny.data.pipeline.collate import Batch
from mmtiny.data.pipeline.gpu_warp import GpuWarper
from mmtiny.engine.budget import Budget
from mmtiny.utils.distributed import get_rank_and_world_size, is_main_process
from mmtiny.utils.signals import defer_interrupts

if TYPE_CHECKING:
    from mmtiny.engine.runner import TinyRunner


class StepSampler:
    """Yields this rank's micro-batches of (sample index, progress) keys, from the budget's current step on."""

    def __init__(self, budget: Budget, micro_batch_size: int, accumulation_steps: int) -> None:
        self.budget = budget
        self.micro_batch_size = micro_batch_size
        self.accumulation_steps = accumulation_steps

    def __len__(self) -> int:
        """In optimizer steps, which are the iterations that hooks count."""
        return self.budget.estimate_total_steps()

    def __iter__(self) -> Iterator[list[tuple[int, float]]]:
        rank, world_size = get_rank_and_world_size()
        for step in itertools.count(self.budget.step):
            progress = self.budget.get_progress_at(step)
            for offset in range(self.accumulation_steps):
                micro_batch_index = (step * self.accumulation_steps + offset) * world_size + rank
                start = micro_batch_index * self.micro_batch_size
                yield [
                    (sample_index, progress) for sample_index in range(start, start + self.micro_batch_size)
                ]


class TrainLoop(BaseLoop):
    """One iteration is one optimizer step, including gradient accumulation. To hooks, the run is one epoch.

    Attributes:
        seconds: The time spent waiting for `data`, in the `network` and optimizer, and in complete `steps`.
        stop_training: A hook sets it to stop early. Unlike an interrupted run, that run is finished.
        interrupt_event: Set when this process receives SIGINT or SIGTERM.
        is_interrupted: Whether any rank has received one.
    """

    epoch = 0
    max_epochs = 1

    def __init__(
        self, runner: TinyRunner, dataloader: DataLoader, budget: Budget, warper: GpuWarper | None
    ) -> None:
        super().__init__(runner, dataloader)
        self.budget = budget
        self.warper = warper
        # Over NCCL, the all-reduce after each step would synchronize with the GPU.
        self.cpu_group = new_group(backend="gloo") if runner.distributed and get_backend() != "gloo" else None
        self.seconds = {"data": 0.0, "network": 0.0, "steps": 0.0}
        self.is_finished = False
        self.is_interrupted = False
        self.stop_training = False
        self.interrupt_event = threading.Event()
        self._iter_during_hooks: int | None = None
        self._validated_step: int | None = None

    @property
    def iter(self) -> int:
        """As in MMEngine: the zero-based index of the current step, until `after_train_iter` has returned."""
        return self.budget.step if self._iter_during_hooks is None else self._iter_during_hooks

    @property
    def max_iters(self) -> int:
        return self.budget.estimate_total_steps()

    def run(self) -> torch.nn.Module:
        runner = self.runner
        with defer_interrupts() as self.interrupt_event:
            runner.call_hook("before_train")
            runner.call_hook("before_train_epoch")
            runner.model.train()
            batches = iter(self.dataloader)
            if self.dataloader.num_workers:  # Workers ignore the signal that would terminate them at exit.
                runner.exit_stack.callback(batches._shutdown_workers)
            if runner.initial_model or self._has_pending_validation():
                self._run_validation()
            runner.initial_model = None
            while self._can_continue() and not self.stop_training:
                is_validation_due = self._run_step(batches)
                if is_validation_due and self._can_continue():
                    self._run_validation()
            if not self.is_interrupted and self._validated_step != self.budget.step:
                self._run_validation()
            self.is_finished = not self.is_interrupted
            runner.call_hook("after_train_epoch")
            runner.call_hook("after_train")
        return runner.model

    def _can_continue(self) -> bool:
        return self.budget.progress < 1 and not self.is_interrupted

    def _has_pending_validation(self) -> bool:
        """Whether a resumed run was interrupted before a due validation, which might have selected best.pth."""
        budget = self.budget
        if budget.seconds is not None or not 0 < budget.progress < 1:
            return False
        validated_steps = [row["step"] for row in self.runner.history_hook.history["val"]]
        return budget.is_validation_due() and budget.step not in validated_steps

    def _run_step(self, batches: Iterator[Batch]) -> bool:
        """Returns whether a validation is due."""
        runner = self.runner
        step = self.iter
        start_time = time.perf_counter()
        micro_batches = [
            next(batches).to_model_inputs(self.warper) for _ in range(runner.optim_wrapper.accumulation_steps)
        ]
        self.seconds["data"] += time.perf_counter() - start_time
        runner.call_hook("before_train_iter", batch_idx=step, data_batch=micro_batches[0])

        network_start_time = time.perf_counter()
        logs = [runner.model.train_step(batch, optim_wrapper=runner.optim_wrapper) for batch in micro_batches]
        network_end_time = time.perf_counter()
        outputs = {name: sum(log[name].detach() for log in logs) / len(logs) for name in logs[0]}
        self.budget.advance(network_end_time - start_time)
        is_validation_due = self._synchronize_ranks(self.budget.is_validation_due())

        self._iter_during_hooks = step
        runner.call_hook("after_train_iter", batch_idx=step, data_batch=micro_batches[0], outputs=outputs)
        self._iter_during_hooks = None
        self.seconds["network"] += network_end_time - network_start_time
        self.seconds["steps"] += time.perf_counter() - start_time
        return is_validation_due

    def _synchronize_ranks(self, is_validation_due: bool) -> bool:
        """Adopt rank 0's progress and any rank's interrupt. Returns rank 0's `is_validation_due`."""
        schedule_state = [self.budget.progress, is_validation_due] if is_main_process() else [0, 0]
        state = torch.tensor([*schedule_state, self.interrupt_event.is_set()], dtype=torch.float64)
        all_reduce(state, "max", self.cpu_group)
        self.budget.progress, validation_flag, interrupt_flag = state.tolist()
        self.is_interrupted = bool(interrupt_flag)
        return bool(validation_flag)

    def _run_validation(self) -> None:
        start_time = time.perf_counter()
        self.is_interrupted = self.runner.val_loop.run() is None
        self._validated_step = self.budget.step
        self.budget.record_validation(time.perf_counter() - start_time)
