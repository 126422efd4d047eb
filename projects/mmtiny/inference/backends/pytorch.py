"""The PyTorch backends: fused and channels-last, and on a GPU in float16 with CUDA graphs."""

import math
import threading
from collections import Counter
from collections.abc import Sequence
from copy import copy, deepcopy
from typing import Any

import torch
from mmengine.config import ConfigDict
from numpy.typing import NDArray
from torch import Tensor, nn

from mmtiny.checkpoints.metadata import ModelMetadata
from mmtiny.inference.backends.base import MAX_STREAMS, Backend
from mmtiny.models.complexity import compute_complexity
from mmtiny.models.data_preprocessor import build_unlabeled_samples
from mmtiny.models.dense_heads.base import DenseNetwork, is_dense
from mmtiny.models.fusion import fuse_model
from mmtiny.ops.nms import scale_limit_by_area
from mmtiny.structures.detection_array import (
    SCORE_COLUMN,
    build_detection_array,
)
from mmtiny.utils.concurrency import get_thread_count
from mmtiny.utils.cuda import CudaGraph

GPU_BATCH_SIZE = 32
RUNS_BEFORE_GRAPH = 3
MAX_GRAPHS = 4


def get_default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def build_torch_backend(model: nn.Module, metadata: ModelMetadata) -> TorchBackend:
    if not is_dense(model):
        return MMDetBackend(model, metadata)
    if torch.cuda.is_available():
        return CudaBackend(model, metadata)
    return TorchBackend(model, metadata)


class TorchBackend(Backend):
    """For a detector with a `DenseHead`.

    Attributes:
        model: A fused float32 copy of the detector.
        network: `model` as a function from uint8 images to boxes and scores.
    """

    name = "PyTorch"

    def __init__(self, model: nn.Module, metadata: ModelMetadata) -> None:
        self.metadata = metadata
        self.torch_device = get_default_device()
        self.device = self.torch_device.type
        self.model: Any = fuse_model(model).to(self.torch_device)
        self.network = DenseNetwork(self.model)

    def compute_complexity(self) -> dict[str, Any]:
        preprocess = self.metadata.preprocess
        return compute_complexity(self.model, preprocess.channels, preprocess.input_size)

    @torch.inference_mode()
    def run_network(self, images: NDArray, low_latency: bool) -> tuple[NDArray, NDArray]:
        boxes, scores = self.network(torch.from_numpy(images).to(self.torch_device))
        return boxes.cpu().numpy(), scores.cpu().numpy()


class CudaBackend(TorchBackend):
    """Streams use the GPU one at a time, and run NMS in parallel.

    Attributes:
        half_network: The float16 network; None once it has overflowed.
        graphs: The captured CUDA graphs, by input shape.
    """

    name = "PyTorch, float16 and CUDA graphs"
    batch_size = GPU_BATCH_SIZE

    def __init__(self, model: nn.Module, metadata: ModelMetadata) -> None:
        super().__init__(model, metadata)
        self.stream_count = min(get_thread_count(), MAX_STREAMS)
        self.half_network: nn.Module | None = deepcopy(self.network).half()
        self.run_counts: Counter[tuple[int, ...]] = Counter()
        self.graphs: dict[tuple[int, ...], CudaGraph] = {}
        self._lock = threading.Lock()

    @torch.inference_mode()
    def run_network(self, images: NDArray, low_latency: bool) -> tuple[NDArray, NDArray]:
        with self._lock, torch.cuda.device(self.torch_device):
            if self.half_network is not None:
                boxes, scores = self._run_float16(self.half_network, torch.from_numpy(images))
                if (boxes.sum() + scores.sum()).isfinite():
                    return boxes.cpu().numpy(), scores.cpu().numpy()
                self.half_network = None
            return super().run_network(images, low_latency)

    def _run_float16(self, network: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
        shape = tuple(images.shape)
        self.run_counts[shape] += 1
        if shape not in self.graphs:
            inputs = images.to(self.torch_device)
            # This run also initializes the thread's CUDA libraries, which must not happen during a capture.
            outputs = network(inputs)
            if self.run_counts[shape] < RUNS_BEFORE_GRAPH or len(self.graphs) >= MAX_GRAPHS:
                return outputs
            self.graphs[shape] = CudaGraph(network, inputs)
        return self.graphs[shape](images)


class MMDetBackend(TorchBackend):
    """For any other MMDetection detector. Its `test_step` gives the candidates, and the common NMS follows."""

    @torch.no_grad()
    def predict_batch(
        self, images: NDArray, sizes_wh: Sequence[tuple[int, int]], score_threshold: float, low_latency: bool
    ) -> list[NDArray]:
        postprocess = self.metadata.postprocess
        score_threshold = max(score_threshold, postprocess.score_thr)
        model = self._configure_model(max(sizes_wh, key=math.prod), score_threshold)
        samples = build_unlabeled_samples(images.shape[1:3], sizes_wh)
        samples = model.test_step({"inputs": torch.from_numpy(images), "data_samples": samples})
        detections = []
        for sample, size_wh in zip(samples, sizes_wh, strict=True):
            boxes, scores, labels = (
                sample.pred_instances[name].cpu().double().numpy() for name in ("bboxes", "scores", "labels")
            )
            candidates = build_detection_array(boxes, scores, labels)
            keep_mask = ~(
                candidates[:, SCORE_COLUMN] < score_threshold
            )  # Keeps NaN, which `apply_nms` reports.
            detections.append(postprocess.apply_nms(candidates[keep_mask], size_wh))
        return detections

    def _configure_model(self, size_wh: tuple[int, int], score_threshold: float) -> Any:
        """A shallow copy of the model without the final NMS, and with limits that scale with the image area."""
        max_candidates = scale_limit_by_area(self.metadata.postprocess.nms_pre, size_wh)
        final_test_cfg = {
            "nms": None,
            "nms_pre": max_candidates,
            "max_per_img": max_candidates,
            "score_thr": score_threshold,
        }
        test_cfgs: dict[str, dict[str, Any]]
        if getattr(self.model, "roi_head", None):
            rpn_test_cfg = {
                key: scale_limit_by_area(self.model.rpn_head.test_cfg[key], size_wh)
                for key in ("nms_pre", "max_per_img")
            }
            test_cfgs = {"roi_head": final_test_cfg, "rpn_head": rpn_test_cfg}
        else:
            test_cfgs = {"bbox_head": final_test_cfg}
        model = _copy_module(self.model)
        for name, test_cfg in test_cfgs.items():
            head = _copy_module(getattr(model, name))
            head.test_cfg = ConfigDict({**head.test_cfg, **test_cfg})
            setattr(model, name, head)
        return model


def _copy_module(module: nn.Module) -> Any:
    """A copy that shares the weights and submodules, and whose attributes and submodules can be reassigned."""
    module_copy = copy(module)
    module_copy._modules = dict(module._modules)
    return module_copy
