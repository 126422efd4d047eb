"""The fraction of this CPU's peak INT8 throughput that exports reach. The peak is measured on wide convolutions.

python benchmarks/cpu_peak.py EXPORT...
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from support.measuring import print_table_row
from torch import Tensor, nn

from mmtiny.checkpoints.metadata import ModelMetadata
from mmtiny.deploy.formats.openvino import OpenVinoFormat
from mmtiny.deploy.tracing import trace_network
from mmtiny.inference.backends.base import Backend
from mmtiny.inference.loader import load_predictor
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.ops.nms import PostprocessConfig
from mmtiny.utils.concurrency import map_in_threads

CHANNEL_COUNT = 256
LAYER_COUNT = 8
INPUT_SIZE = 64
RUN_COUNT = 60


class ConvolutionStack(nn.Sequential):
    def __init__(self) -> None:
        hidden_layers = (
            layer
            for _ in range(LAYER_COUNT)
            for layer in (nn.Conv2d(CHANNEL_COUNT, CHANNEL_COUNT, 3, padding=1), nn.ReLU())
        )
        super().__init__(
            nn.Conv2d(4, CHANNEL_COUNT, 1), nn.ReLU(), *hidden_layers, nn.Conv2d(CHANNEL_COUNT, 8, 1)
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return super().forward(images.float().permute(0, 3, 1, 2) / 255).chunk(2, 1)


def measure_images_per_second(backend: Backend, input_size: int) -> float:
    images = np.random.default_rng(0).integers(
        256, size=(1, input_size, input_size, backend.metadata.preprocess.channels), dtype="u1"
    )
    backend.run_network(images, False)
    start_time = time.perf_counter()
    for _ in map_in_threads(
        lambda _: backend.run_network(images, False), range(RUN_COUNT), backend.stream_count
    ):
        pass
    return RUN_COUNT / (time.perf_counter() - start_time)


def measure_peak_gops() -> float:
    """Billions of operations per second."""
    torch.manual_seed(0)
    export = OpenVinoFormat(trace_network(ConvolutionStack(), 4))
    export.quantize(
        [np.random.default_rng(0).integers(256, size=(1, INPUT_SIZE, INPUT_SIZE, 4), dtype=np.uint8)]
    )
    with tempfile.TemporaryDirectory() as directory:
        export.save(Path(directory), ModelMetadata([], PreprocessConfig(4), PostprocessConfig(0, 0, 0, 0)))
        images_per_second = measure_images_per_second(load_predictor(Path(directory)).backend, INPUT_SIZE)
    return images_per_second * 2 * 9 * CHANNEL_COUNT**2 * INPUT_SIZE**2 * LAYER_COUNT / 1e9


def main() -> None:
    peak_gops = measure_peak_gops()
    print(f"Peak: {peak_gops:.0f} billion operations per second")
    for path in sys.argv[1:]:
        backend = load_predictor(Path(path)).backend
        complexity = backend.compute_complexity()
        achieved_gops = complexity["gflops"] * measure_images_per_second(
            backend, complexity["gflops_input_size"]
        )
        print_table_row(
            Path(path).name,
            f"{complexity['gflops']:.1f} GFLOPs",
            f"{achieved_gops:.0f}",
            f"{achieved_gops / peak_gops:.0%}",
        )


if __name__ == "__main__":
    main()
