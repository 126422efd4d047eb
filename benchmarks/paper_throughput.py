"""Training throughput of YOLOv8n with mosaic augmentation, at 640 px and batch size 64, against Ultralytics.

python benchmarks/paper_throughput.py DATA

Both cache decoded images in memory. The warmup iterations, which tune kernels, are excluded.
"""

import contextlib
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from mmengine.hooks import Hook
from support.measuring import print_table_row
from support.peers import enable_all_cores, import_ultralytics

import mmtiny
from mmtiny.registry import HOOKS
from mmtiny.utils.process import configure_malloc

BATCH_SIZE = 64
HAS_GPU = torch.cuda.is_available()
WARMUP_IMAGE_COUNT = (20 if HAS_GPU else 1) * BATCH_SIZE
TIMED_IMAGE_COUNT = (60 if HAS_GPU else 2) * BATCH_SIZE
GPU_VARIANTS: dict[str, Any] = {"compile=True": {"compile": True}, "compile=graphs": {"compile": "graphs"}}
VARIANTS: dict[str, Any] = {"defaults": {}} | (GPU_VARIANTS if HAS_GPU else {"--no-amp": {"amp": False}})


class MeasurementComplete(Exception):
    """Stops training. Its argument is the throughput in images per second."""


class ThroughputMeter:
    def __init__(self) -> None:
        self.image_count = 0
        self.start_time: float | None = None

    def record_batch(self, batch_size: int) -> None:
        self.image_count += batch_size
        if self.start_time is None:
            if self.image_count >= WARMUP_IMAGE_COUNT:
                self.start_time = self._get_synchronized_time()
                self.image_count = 0
        elif self.image_count >= TIMED_IMAGE_COUNT:
            raise MeasurementComplete(self.image_count / (self._get_synchronized_time() - self.start_time))

    @staticmethod
    def _get_synchronized_time() -> float:
        if HAS_GPU:
            torch.cuda.synchronize()
        return time.perf_counter()


@HOOKS.register_module()
class ThroughputHook(Hook):
    def before_train(self, runner: Any) -> None:
        self.meter = ThroughputMeter()

    def after_train_iter(self, runner: Any, **_: Any) -> None:
        self.meter.record_batch(BATCH_SIZE)


def train_mmtiny(data_root: str, directory: Path, options: dict[str, Any]) -> None:
    configure_malloc()
    benchmark_options = {
        "default_hooks.throughput": {"type": "ThroughputHook"},
        "input_channels": 3,
        "cache_gb": 8,
    }
    mmtiny.train("yolov8_n", data_root, directory, recipe="paper", cfg_options=options | benchmark_options)


def train_ultralytics(data_root: str, directory: Path, options: dict[str, Any]) -> None:
    """On a CPU, Ultralytics uses its default of 16 images per micro-batch and 4 accumulation steps."""
    mmtiny.convert_data(data_root, directory, to="yolo")
    # Hard links extend the first epoch, so that the pause between epochs is not timed.
    images = sorted(directory.glob("images/train/*"))
    for copy_index, image in product(range((WARMUP_IMAGE_COUNT + TIMED_IMAGE_COUNT) // len(images)), images):
        for path in (image, directory / f"labels/train/{image.stem}.txt"):
            path.with_stem(f"{path.stem}-{copy_index}").hardlink_to(path)
    model = import_ultralytics().YOLO("yolov8n.yaml")
    meter = ThroughputMeter()
    model.add_callback("on_train_start", enable_all_cores)
    model.add_callback("on_train_batch_end", lambda trainer: meter.record_batch(trainer.batch_size))
    settings = {"optimizer": "SGD", "warmup_epochs": 0, "cache": "ram", "deterministic": False, **options}
    batch_size = BATCH_SIZE if HAS_GPU else 16
    # The AMP check would download a model.
    with patch("ultralytics.engine.trainer.check_amp", return_value=HAS_GPU):
        model.train(
            data=directory / "data.yaml",
            batch=batch_size,
            val=False,
            plots=False,
            save=False,
            project=directory,
            **settings,
        )


def measure_throughput(train: Any, data_root: str, *arguments: Any) -> float:
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(sys.stderr):
        try:
            train(data_root, Path(directory) / "run", *arguments)
        except MeasurementComplete as result:
            return result.args[0]
    raise SystemExit(f"{data_root} has too few images to time.")


def main(data_root: str) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # Its logger binds to stdout on import.
        name = f"Ultralytics {import_ultralytics().__version__}"
    reference_variants: dict[str, Any] = {name: {}} | (
        {f"{name}, compile=True": {"compile": True}} if HAS_GPU else {}
    )
    throughputs = {
        name: measure_throughput(train_ultralytics, data_root, options)
        for name, options in reference_variants.items()
    }
    reference_throughput = max(throughputs.values())
    throughputs |= {
        f"mmtiny, {name}": measure_throughput(train_mmtiny, data_root, options)
        for name, options in VARIANTS.items()
    }
    print_table_row("Trainer", "Images per second", "Speedup over Ultralytics")
    for name, throughput in throughputs.items():
        print_table_row(name, f"{throughput:.1f}", f"{throughput / reference_throughput:.2f}×")


if __name__ == "__main__":
    main(sys.argv[1])
