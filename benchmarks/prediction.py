"""End-to-end inference speed against Ultralytics: from 600 files to written boxes, with start-up, on all cores.

python benchmarks/prediction.py speck_hit_uav yolo26n --data hit_uav --work-dir bench
python benchmarks/prediction.py run/best.pth yolov8s --data hit_uav --work-dir bench --few

With a GPU it times only PyTorch, and Ultralytics at batch sizes 1 and 32. Otherwise it also times the exports.
"""

import argparse
import json
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from support.exports import (
    ULTRALYTICS_EXPORTS,
    create_ultralytics_weights,
    export_mmtiny_model,
    export_ultralytics_model,
)
from support.measuring import RUN_WORKLOAD, ResourceUsage, measure_mmtiny, measure_process, print_table_row

from mmtiny.data.loading.loader import read_usable_dataset
from mmtiny.data.options import DataOptions
from mmtiny.structures.image import ImageRecord

# The export format, and whether it is quantized to INT8.
MMTINY_EXPORTS = {
    "ONNX": ("onnx", False),
    "ONNX INT8": ("onnx", True),
    "OpenVINO": ("openvino", False),
    "OpenVINO INT8": ("openvino", True),
}
FASTEST_EXPORT = "OpenVINO INT8"


class Measurement(NamedTuple):
    """The usage for all images, and the formatted median, p95 and cold-start latency, if measured."""

    usage: ResourceUsage
    latencies: Sequence[str] = ("", "", "")


def copy_images(images: Sequence[ImageRecord], directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    for image in images:
        shutil.copyfile(image.file, directory / image.file.name)


def run_ultralytics(weights: Path, flags: Sequence[object], input_directory: Path) -> ResourceUsage:
    result_path = input_directory.with_name("reference.json")
    return measure_process(
        *RUN_WORKLOAD, "ultralytics_predict", weights, input_directory, result_path, *flags
    )


def run_mmtiny(weights: object, flags: Sequence[object], input_directory: Path) -> ResourceUsage:
    output_directory = input_directory.with_name("predictions")
    return measure_mmtiny(
        "predict", weights, input_directory, "--out", output_directory, "--overwrite", *flags
    )


def measure_pipeline(
    run_pipeline: Callable[[Path], ResourceUsage], latency_arguments: Sequence[object], work_directory: Path
) -> Measurement:
    """Measure throughput and latency. `latency_arguments` are a latency workload, its weights and its flags."""
    usage = run_pipeline(work_directory / "images")
    cold_start = run_pipeline(work_directory / "first_image")
    workload, weights, *flags = latency_arguments
    latencies_path = work_directory / "latencies.json"
    measure_process(*RUN_WORKLOAD, workload, weights, work_directory / "images", latencies_path, *flags)
    median, p95 = 1000 * np.percentile(json.loads(latencies_path.read_text()), (50, 95))
    return Measurement(usage, (f"{median:.1f} ms", f"{p95:.1f} ms", f"{cold_start.seconds:.2f} s"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    parser.add_argument("reference", help="the Ultralytics model: yolo26n, yolov8n or yolov8s")
    parser.add_argument("--data", required=True)
    parser.add_argument("--work-dir", type=Path, required=True)
    parser.add_argument("--images", type=int, default=600)
    parser.add_argument("--few", action="store_true", help="only OpenVINO INT8, and Ultralytics in PyTorch")
    parser.add_argument("--prepare", action="store_true", help="only create the exports")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    dataset = read_usable_dataset(DataOptions(root=args.data))
    work_directory = args.work_dir.absolute()
    has_gpu = torch.cuda.is_available()
    images = dataset.get_split("train")[: args.images]
    copy_images(images, work_directory / "images")
    copy_images(images[:1], work_directory / "first_image")
    size_hw = images[0].size_wh[::-1]

    mmtiny_models: dict[str, object] = {"PyTorch": args.weights} if has_gpu or not args.few else {}
    reference_weights = create_ultralytics_weights(args.reference, dataset, work_directory)
    reference_models = {"PyTorch": (reference_weights, 1)}
    if has_gpu:
        reference_models["PyTorch, batch 32"] = reference_weights, 32
    else:
        for variant in [FASTEST_EXPORT] if args.few else MMTINY_EXPORTS:
            mmtiny_models[variant] = export_mmtiny_model(
                args.weights, *MMTINY_EXPORTS[variant], dataset, work_directory
            )
        for variant in [FASTEST_EXPORT] if args.few else ULTRALYTICS_EXPORTS:
            path = export_ultralytics_model(args.reference, variant, size_hw, dataset, work_directory)
            reference_models[variant] = path, ULTRALYTICS_EXPORTS[variant][1].get("batch", 1)
    if args.prepare:
        return

    measurements = {}
    for variant, (path, batch_size) in reference_models.items():
        flags = ["--size", *size_hw, "--batch", batch_size, *(["--half"] if has_gpu else [])]
        run_pipeline = partial(run_ultralytics, path, flags)
        if batch_size > 1:
            measurement = Measurement(run_pipeline(work_directory / "images"))
        else:
            measurement = measure_pipeline(
                run_pipeline, ["ultralytics_latency", path, *flags], work_directory
            )
        measurements[f"Ultralytics {args.reference}, {variant}"] = measurement
    reference_seconds = [measurement.usage.seconds for measurement in measurements.values()]
    for variant, weights in mmtiny_models.items():
        run_pipeline = partial(run_mmtiny, weights, ["--no-pictures"])
        measurements[f"mmtiny, {variant}"] = measure_pipeline(
            run_pipeline, ["mmtiny_latency", weights], work_directory
        )
    if not args.few:
        usage = run_mmtiny(weights, [], work_directory / "images")
        measurements[f"mmtiny, {variant}, with visualizations"] = Measurement(usage)

    speedup_headers = ("Speedup over Ultralytics PyTorch", "Speedup over fastest Ultralytics")
    print_table_row("Pipeline", "Images/s", *speedup_headers, "Median", "p95", "Cold start", "Memory")
    for title, (usage, latencies) in measurements.items():
        speedups = (
            f"{seconds / usage.seconds:.1f}×" for seconds in (reference_seconds[0], min(reference_seconds))
        )
        print_table_row(
            title, f"{len(images) / usage.seconds:.1f}", *speedups, *latencies, f"{usage.peak_gb:.2f} GB"
        )


if __name__ == "__main__":
    main()
