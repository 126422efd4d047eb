"""CUDA graph capture and asynchronous host-to-device copies."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from mmtiny.utils.process import pause_gc


class CudaGraph:
    """Captures `function` and replays it with a single launch. Each call overwrites the previous outputs.

    Capture executes no kernels. `function` must already have run on this thread, to initialize the CUDA libraries.

    Args:
        example_inputs: Tensors with the shapes and dtypes of all later inputs.
        share_pool_with: A graph whose intermediate tensors this one reads. They share a memory pool.
    """

    def __init__(
        self, function: Callable[..., Any], *example_inputs: Tensor, share_pool_with: CudaGraph | None = None
    ) -> None:
        self.inputs = [tensor.detach().clone() for tensor in example_inputs]
        self.graph = torch.cuda.CUDAGraph()
        pool = share_pool_with.graph.pool() if share_pool_with else None
        # The garbage collector might free another graph, which CUDA forbids during capture.
        with pause_gc(), torch.cuda.graph(self.graph, pool, capture_error_mode="thread_local"):
            self.outputs = function(*self.inputs)

    def __call__(self, *inputs: Tensor) -> Any:
        for static_input, new_input in zip(self.inputs, inputs, strict=True):
            static_input.copy_(new_input)
        self.graph.replay()
        return self.outputs


def copy_to_device(values: NDArray | Tensor, device: torch.device) -> Tensor:
    """Copy `values` to `device` through pinned memory, without synchronizing with queued kernels."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
