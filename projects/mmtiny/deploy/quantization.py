"""Post-training INT8 quantization with NNCF."""

import logging
import os
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmtiny.compat.telemetry import import_without_telemetry
from mmtiny.inference.backends.base import INPUT_NAME
from mmtiny.inference.predictor import Predictor
from mmtiny.inference.tiling import round_up_to_stride
from mmtiny.io.preprocessing import compute_scaled_size
from mmtiny.io.sources import build_file_source
from mmtiny.ops.boxes import compute_centers, compute_square_window
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import IgnoreType
from mmtiny.utils.process import has_cpu_feature

CALIBRATION_SAMPLE_COUNT = 128
CALIBRATION_SAMPLE_SIZE = 640
MAX_SAMPLES_PER_IMAGE = 4


def sample_calibration_inputs(predictor: Predictor, images: Sequence[ImageRecord]) -> list[NDArray]:
    """Return (1, H, W, C) uint8 inputs of one shape. A large image is cropped around a random object."""
    rng = np.random.default_rng(0)
    sample_count = min(CALIBRATION_SAMPLE_COUNT, MAX_SAMPLES_PER_IMAGE * len(images))
    crops = []
    for index in np.resize(rng.permutation(len(images)), sample_count).tolist():
        image = images[index]
        source = build_file_source(image, predictor.preprocess)
        scale = predictor.compute_scale(source)
        centers = compute_centers(image.objects.filter_by_ignore_type(IgnoreType.NONE).boxes)
        center = rng.choice(centers) if len(centers) else rng.random(2) * image.size_wh
        window = compute_square_window(center, np.ceil(CALIBRATION_SAMPLE_SIZE / scale), image.size_wh)
        width, height = compute_scaled_size((window[2] - window[0], window[3] - window[1]), scale)
        size_wh = (min(width, CALIBRATION_SAMPLE_SIZE), min(height, CALIBRATION_SAMPLE_SIZE))
        crops.append(source.read_window(window, size_wh).copy())
    padded_height = round_up_to_stride(max(crop.shape[0] for crop in crops))
    padded_width = round_up_to_stride(max(crop.shape[1] for crop in crops))
    return [predictor.pad_image(crop, (padded_height, padded_width))[None] for crop in crops]


def find_decoding_nodes(traced_model: Any) -> list[Any]:
    """The nodes after the last convolutions. They decode logits to pixels, which needs more than 8 bits."""
    convolution_dependencies: set[str] = set()
    nodes = []
    for node in reversed(traced_model.graph.node):
        if node.op_type == "Conv" or convolution_dependencies.intersection(node.output):
            convolution_dependencies.update(node.input)
        else:
            nodes.append(node)
    return nodes


def quantize_model(model: Any, samples: Sequence[NDArray], float_node_names: list[str]) -> Any:
    """Return an INT8 version of an ONNX or OpenVINO `model`, in which `float_node_names` stay in FP32."""
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # Hides a warning about CUDA.
    nncf = import_without_telemetry("nncf")
    nncf.set_log_level(logging.ERROR)
    # Without VNNI, an x86 CPU's INT8 accumulation overflows unless the weights are limited to 7 bits.
    needs_overflow_fix = has_cpu_feature("avx") and not has_cpu_feature("vnni")
    overflow_fix = nncf.OverflowFix.ENABLE if needs_overflow_fix else None
    # NNCF prints a progress bar to stdout.
    with Path(os.devnull).open("w", encoding="utf-8") as null_device, redirect_stdout(null_device):
        return nncf.quantize(
            model,
            nncf.Dataset([{INPUT_NAME: sample} for sample in samples]),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(samples),
            ignored_scope=nncf.Scope(names=float_node_names, validate=False),
            advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix),
        )
