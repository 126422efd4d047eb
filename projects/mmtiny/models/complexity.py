"""Parameter and FLOP counts, by the papers' definitions."""

from typing import Any

import torch
from torch import nn

from mmtiny.models.data_preprocessor import build_unlabeled_samples

REFERENCE_SIZE = 640


def compute_complexity(model: nn.Module, channels: int, input_size: int | None) -> dict[str, Any]:
    size = input_size or REFERENCE_SIZE
    gflops = count_gflops(model, channels, size)
    return {"params": count_parameters(model), "gflops": gflops, "gflops_input_size": size}


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def count_gflops(model: nn.Module, channels: int, size: int) -> float:
    """Twice the multiply-accumulates of convolutions and matrix products, for one square input, in billions."""
    from torch.utils.flop_counter import FlopCounterMode  # Imports Triton, which inference does not need.

    # Use noise: a two-stage detector's FLOPs depend on its proposal count, which is low on a blank image.
    image = torch.rand(1, channels, size, size, generator=torch.Generator().manual_seed(0))
    samples = build_unlabeled_samples((size, size), [(size, size)])
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(image.to(next(model.parameters()).device), samples, mode="tensor")
    return counter.get_total_flops() / 1e9
