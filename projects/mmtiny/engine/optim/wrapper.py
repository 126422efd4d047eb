"""The optimizer step, with mixed precision and gradient accumulation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.optim import OptimWrapper
from torch import Tensor, nn


class MixedPrecisionOptimWrapper(OptimWrapper):
    """Averages the gradients of `accumulative_counts` micro-batches into one step, on any device.

    Args:
        dtype: The autocast dtype; None trains in float32.
        loss_scale: A constant factor on the loss, and so on the gradients.
        **kwargs: `OptimWrapper`'s arguments.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        dtype: torch.dtype | None = None,
        loss_scale: float = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(optimizer, **kwargs)
        self.device_type = self._get_parameters()[0].device.type
        self.dtype = dtype
        self.loss_scale = loss_scale
        self.scaler = torch.amp.GradScaler(self.device_type, enabled=dtype == torch.float16)

    def _get_parameters(self) -> list[nn.Parameter]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    @property
    def accumulation_steps(self) -> int:
        return self._accumulative_counts

    def initialize_count_status(self, model: nn.Module, init_counts: int, max_counts: int) -> None:
        """No-op: the loop counts optimizer steps, so a run never starts or ends within an accumulation."""

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with (
            super().optim_context(model),
            torch.autocast(self.device_type, self.dtype, enabled=self.dtype is not None),
        ):
            yield

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        super().backward(self.scaler.scale(loss * self.loss_scale), **kwargs)

    def step(self, **kwargs: Any) -> None:
        self.scaler.unscale_(self.optimizer)
        if self.clip_grad_kwargs:
            self.clip_func(self._get_parameters(), foreach=True, **self.clip_grad_kwargs)
        self.scaler.step(self.optimizer, **kwargs)
        self.scaler.update()

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
