"""Training through CUDA graphs. On small crops, launching the kernels takes longer than running them."""

import gc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mmtiny.engine.optim.muon import MuonAdamW, orthogonalize_matrices
from mmtiny.models.dense_heads.dfl_head import DFLHead
from mmtiny.utils.cuda import CudaGraph

# isort: split

from mmdet.models.utils import unpack_gt_instances
from mmdet.structures import DetDataSample

# Eager steps before capture, in which cuDNN selects its kernels.
WARMUP_STEPS = 2
# Their layers have static control flow. For other layers, a replay would repeat the captured branch.
CAPTURE_SAFE_PACKAGES = (
    "torch.nn.",
    "mmcv.cnn.",
    "mmengine.model.",
    "mmdet.models.losses.",
    "mmdet.models.layers.csp_layer",
    "mmyolo.",
    "mmtiny.",
    "aid_yolo.",
    "as_yolo.",
)


def is_capture_safe(network: nn.Module) -> bool:
    return isinstance(getattr(network, "bbox_head", None), DFLHead) and all(
        type(layer).__module__.startswith(CAPTURE_SAFE_PACKAGES) for layer in network.modules()
    )


def enable_cuda_graphs(network: Any, optimizer: torch.optim.Optimizer) -> None:
    """Afterward, the input shape of `network.loss` must stay constant."""
    network.loss = _GraphedLoss(network)
    if isinstance(optimizer, MuonAdamW):
        optimizer.orthogonalize = _GraphedOrthogonalizer()


class _GraphedLoss:
    """Replays the network's forward and backward passes. The loss has dynamic shapes, so it runs eagerly."""

    def __init__(self, network: Any) -> None:
        self.network = network
        self.call_count = 0

    def __call__(self, inputs: Tensor, samples: Sequence[DetDataSample]) -> dict[str, Tensor]:
        self.call_count += 1
        if self.call_count <= WARMUP_STEPS:
            head_outputs = self._run_network(inputs)
        else:
            if self.call_count == WARMUP_STEPS + 1:
                self._capture_graphs(inputs)
            flat_outputs = iter(_GraphReplay.apply(self, inputs.detach().requires_grad_()))
            head_outputs = [[next(flat_outputs) for _ in levels] for levels in self.forward_graph.outputs]
        gt_instances, ignored_instances, image_metas = unpack_gt_instances(samples)
        return self.network.bbox_head.loss_by_feat(
            *head_outputs, gt_instances, image_metas, ignored_instances
        )

    def _run_network(self, inputs: Tensor) -> Sequence[Sequence[Tensor]]:
        return self.network(inputs, mode="tensor")

    def _capture_graphs(self, inputs: Tensor) -> None:
        gc.collect()  # An earlier step's autograd nodes would bind the capture to that step's stream.
        self.forward_graph = CudaGraph(self._run_network, inputs)
        self.static_outputs = [level for levels in self.forward_graph.outputs for level in levels]
        with torch.autocast("cuda", enabled=False):
            self.backward_graph = CudaGraph(
                lambda *gradients: torch.autograd.backward(self.static_outputs, gradients),
                *self.static_outputs,
                share_pool_with=self.forward_graph,
            )
        self.static_gradients = [(weight, weight.grad) for weight in self.network.parameters()]


class _GraphReplay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graphed_loss: _GraphedLoss, inputs: Tensor) -> tuple[Tensor, ...]:
        context.graphed_loss = graphed_loss
        graphed_loss.forward_graph(inputs)
        return tuple(output.detach() for output in graphed_loss.static_outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None]:
        context.graphed_loss.backward_graph(*gradients)
        for weight, gradient in context.graphed_loss.static_gradients:
            weight.grad = gradient
        return None, None


class _GraphedOrthogonalizer:
    def __init__(self) -> None:
        self.graphs: dict[torch.Size, CudaGraph] = {}

    def __call__(self, matrices: Tensor) -> Tensor:
        if matrices.shape in self.graphs:
            return self.graphs[matrices.shape](matrices)
        result = orthogonalize_matrices(matrices)
        self.graphs[matrices.shape] = CudaGraph(orthogonalize_matrices, matrices)
        return result
