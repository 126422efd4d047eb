"""Muon (Jordan et al., 2024) for convolution kernels, with AdamW for all other parameters."""

from collections import defaultdict
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from mmtiny.engine.autotune import select_autocast_dtype
from mmtiny.registry import OPTIMIZERS

# Five Newton-Schulz iterations of this odd polynomial map singular values in (0.003, 1] to [0.68, 1.2].
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
# The RMS of an update relative to the learning rate. It matches AdamW's, so both use one learning rate.
UPDATE_RMS = 0.2
MIN_RANK = 16
# Above this rank, orthogonalizing a matrix costs more than the rest of a step.
MAX_RANK = 640


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """(N, rows, columns) with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = COEFFICIENTS
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    if select_autocast_dtype("auto", matrices.device) == torch.bfloat16:
        matrices = matrices.bfloat16()
    elif matrices.shape[2] >= 2 * matrices.shape[1]:
        return _orthogonalize_via_gram_matrix(matrices)
    for _ in range(ITERATIONS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(
            gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), matrices, beta=linear
        )
    return matrices


def _orthogonalize_via_gram_matrix(matrices: Tensor) -> Tensor:
    """The same iteration on the (rows, rows) Gram matrix. It takes fewer FLOPs for wide matrices, but needs float32."""
    linear, cubic, quintic = COEFFICIENTS
    gram = matrices @ matrices.mT
    factors = []
    for iteration in range(ITERATIONS):
        factor = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
        factor.diagonal(dim1=1, dim2=2).add_(linear)
        factors.append(factor)
        if iteration < ITERATIONS - 1:
            gram = factor @ gram @ factor
    return reduce(torch.bmm, reversed(factors)) @ matrices


@OPTIMIZERS.register_module()
class MuonAdamW(torch.optim.AdamW):
    """Updates kernels with their orthogonalized momentum. Depthwise, narrow and very large kernels use AdamW.

    `torch.optim.Muon` takes only 2-D parameters, one at a time, and uses bfloat16 where a CPU only emulates it.

    Args:
        momentum: The Nesterov momentum of the kernels.
        **kwargs: AdamW's arguments. `lr` and `weight_decay` also apply to the kernels.
    """

    def __init__(self, params: Any, momentum: float = 0.9, **kwargs: Any) -> None:
        super().__init__(params, **kwargs)
        self.momentum = momentum
        self.orthogonalize: Callable[[Tensor], Tensor] = orthogonalize_matrices

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update the kernels and clear their gradients, so that AdamW skips them."""
        for group in self.param_groups:
            kernels = [weight for weight in group["params"] if weight.grad is not None and _is_matrix(weight)]
            if kernels:
                self._step_kernels(kernels, group["lr"], group["weight_decay"])
        super().step()

    def _step_kernels(self, weights: list[Any], lr: float, weight_decay: float) -> None:
        weights_by_shape = defaultdict(list)
        for weight in weights:
            weights_by_shape[weight.shape].append(weight)
            if not self.state[weight]:  # AdamW looks for `step` when it loads a state.
                self.state[weight].update(momentum=torch.zeros_like(weight), step=torch.zeros(()))
        gradients = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - self.momentum)
        torch._foreach_lerp_(gradients, momenta, self.momentum)
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        for same_shape_weights in weights_by_shape.values():
            # In this order of axes, channels-last kernels are plain matrices.
            stacked = torch.stack([weight.grad.movedim(1, -1) for weight in same_shape_weights])
            updates = self.orthogonalize(stacked.flatten(2))
            update_scale = UPDATE_RMS * max(updates.shape[1:]) ** 0.5
            torch._foreach_add_(
                same_shape_weights,
                updates.float().reshape(stacked.shape).movedim(-1, 2).unbind(),
                alpha=-lr * update_scale,
            )
        for weight in weights:
            weight.grad = None


def _is_matrix(weight: Tensor) -> bool:
    return (
        weight.ndim > 1
        and weight.shape[1] > 1
        and MIN_RANK <= min(len(weight), weight.numel() // len(weight)) <= MAX_RANK
    )
