"""Hardware-dependent settings: precision, micro-batch size, augmentation device, workers and compilation."""

import os
import sys
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from mmtiny.data.pipeline.collate import collate_samples
from mmtiny.data.pipeline.gpu_warp import GpuWarper
from mmtiny.data.pipeline.training_dataset import Sample, TrainingDataset
from mmtiny.errors import UserError
from mmtiny.models.dense_heads.base import is_dense
from mmtiny.utils.concurrency import get_cpu_count

PROBE_SIZE = 128
# Larger batches are no faster on a CPU, and a constant makes runs reproducible across machines.
CPU_ACTIVATION_BYTES = 1.5e9
# Fractions of the free GPU memory.
GPU_ACTIVATION_FRACTION = 0.6
GPU_IMAGE_CACHE_FRACTION = 0.4
MAX_WORKERS = 8
COMPILE_MODES = {False: None, True: "default", "graphs": "reduce-overhead"}


def select_autocast_dtype(amp: bool | str, device: torch.device) -> torch.dtype | None:
    """The mixed precision dtype, or None for float32. "auto" enables it only on hardware that supports it."""
    if amp not in ("auto", True, False):
        raise UserError(f"amp is {amp!r}. Use 'auto', True or False.")
    dtype = torch.bfloat16
    if device.type == "cuda":
        major_capability = torch.cuda.get_device_capability(device)[0]
        is_accelerated = major_capability >= 7
        if major_capability < 8:
            dtype = torch.float16
    else:
        is_accelerated = torch.cpu._is_avx512_bf16_supported()
    is_enabled = is_accelerated if amp == "auto" else amp
    return dtype if is_enabled else None


def estimate_max_batch_size(model: Any, example: Sample, dtype: torch.dtype | None) -> int:
    """The largest micro-batch of samples like `example` whose saved activations fit in memory.

    A dense detector's memory is proportional to the pixel count, so it is probed at `PROBE_SIZE`. Detectors with
    proposals or queries are probed at full size.
    """
    model = deepcopy(model).train()
    image_size, _, channels = example["img"].shape
    probe_size = PROBE_SIZE if is_dense(model) else image_size
    device = next(model.parameters()).device

    def measure_saved_bytes(batch_size: int) -> int:
        bytes_by_address: dict[int, int] = {}

        def record_tensor(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            bytes_by_address[storage.data_ptr()] = storage.nbytes()
            return tensor.detach()  # Returning the tensor itself would leak its autograd graph.

        with (
            torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor),
            torch.autocast(device.type, dtype, enabled=dtype is not None),
        ):
            if is_dense(model):
                model(torch.zeros(batch_size, channels, PROBE_SIZE, PROBE_SIZE, device=device), mode="tensor")
            else:
                inputs = collate_samples([example] * batch_size).to_model_inputs()
                model(**model.data_preprocessor(inputs, True), mode="loss")
        return sum(bytes_by_address.values())

    # The difference excludes the weights, which do not grow with the batch.
    bytes_per_image = (measure_saved_bytes(3) - measure_saved_bytes(2)) * (image_size / probe_size) ** 2
    torch.cuda.empty_cache()
    available_bytes = CPU_ACTIVATION_BYTES
    if device.type == "cuda":
        available_bytes = torch.cuda.mem_get_info(device)[0] * GPU_ACTIVATION_FRACTION
    return max(int(available_bytes / bytes_per_image), 1)


def should_warp_on_device(
    augment_on_device: bool | str, dataset: TrainingDataset, device: torch.device
) -> bool:
    """The value "auto" requires a GPU with memory for all images, and no transform that reads pixels."""
    if augment_on_device not in ("auto", True, False):
        raise UserError(f"augment_on_device is {augment_on_device!r}. Use 'auto', True or False.")
    if augment_on_device is True and dataset.needs_pixels:
        raise UserError(
            "augment_on_device is True, but train_pipeline has a transform that runs on the CPU. Use 'auto'."
        )
    if augment_on_device != "auto":
        return bool(augment_on_device)
    if device.type != "cuda" or dataset.needs_pixels:
        return False
    available_bytes = torch.cuda.mem_get_info(device)[0] * GPU_IMAGE_CACHE_FRACTION
    return GpuWarper.compute_required_bytes(dataset.image_cache) < available_bytes


def compile_network(network: nn.Module, mode: bool | str, accumulation_steps: int) -> None:
    """Compile the backbone and neck, whose shapes are static. The `state_dict` keys are unchanged."""
    if mode not in tuple(COMPILE_MODES):
        raise UserError(f"compile is {mode!r}. Use False, True or 'graphs'.")
    # A graph replay overwrites the gradients of the previous micro-batch.
    if mode == "graphs" and accumulation_steps > 1:
        raise UserError(
            f"compile is 'graphs', but a batch has {accumulation_steps} micro-batches. "
            "Use True, or a smaller batch_size."
        )
    for name, module in network.named_children():
        if mode and name in ("backbone", "neck"):
            module.compile(mode=COMPILE_MODES[mode], dynamic=False)


def select_num_workers(device: torch.device) -> int:
    """0 on a CPU, whose cores the network needs, and on systems where fork cannot share the image cache."""
    if device.type == "cpu" or sys.platform != "linux":
        return 0
    return min(get_cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), MAX_WORKERS)
