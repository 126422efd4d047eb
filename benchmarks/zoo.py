"""Write docs/zoo.md: each model's parameters, FLOPs, speed and data loading time, with the papers' figures.

python benchmarks/zoo.py HIT_UAV [MODEL ...]    # with models, it only prints their rows
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from mmengine.logging import MMLogger

import mmtiny
from mmtiny.config.derive import derive_model_config
from mmtiny.config.loader import load_config
from mmtiny.data.formats.coco import write_coco
from mmtiny.data.loading.loader import read_dataset
from mmtiny.data.options import DataOptions
from mmtiny.data.synthetic import generate_image
from mmtiny.inference.torch_loader import build_predictor
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.models.builder import build_model
from mmtiny.registry import HOOKS
from mmtiny.utils.process import configure_malloc
from mmtiny.visualization.markup import format_markdown_table
from mmtiny.zoo.configs import list_base_configs

PAGE_PATH = Path(__file__).parents[1] / "docs/zoo.md"
INPUT_SIZE = 640
INFERENCE_SECONDS = 1.5
TRAINING_SECONDS = 2.5
SUBSET_STRIDE = 10
# Millions of parameters, GFLOPs and FPS, as reported in each paper.
AID_YOLO_PAPER_FIGURES = {
    "aid_yolo": "7.59, 30.6, 208",
    "aid_yolo_ciou": "7.59, -, -",
    "aid_yolo_elan": "7.56, -, -",
    "yolov5_su": "9.11, 23.8, 196",
    "yolov6_s": "16.3, 44, 200",
    "yolov8_s": "11.1, 28.5, 238",
    "yolov8_m": "25.84, 78.7, 159",
    "yolov8_l": "43.61, 164.8, 132",
    "yolov8_x": "68.13, 257.4, 90",
    "yolov9_s": "7.29, 26.7, 188",
    "yolov10_s": "8.04, 24.5, 250",
    "rtdetr_r50": "41.95, 125.7, 141",
    "yolov8_s_ghost": "5.92, 16.1, 263",
    "yolov8_s_p2": "10.6, 36.7, 182",
    "yolox_s": "-, -, 60",
    "fcos": "-, -, 52",
    "retinanet": "55.39, 293.4, 46",
    "gfl": "19.13, 159.2, -",
    "faster_rcnn": "60.19, 289.3, -",
    "mobilenetv2": "10.30, 124.2, -",
    "shufflenet": "12.11, 142.6, -",
}
AS_YOLO_PAPER_FIGURES = {
    "yolov8_n": "3.006, 8.1, -",
    "as_yolo_paper": "2.759, 7.1, 99.6",
    "as_yolo_cfnext": "2.662, 7.2, 98.2",
    "as_yolo_cfnext_batchnorm": "2.662, 7.2, 98.1",
    "as_yolo_cfnext_dilation1": "2.581, 6.8, 103.6",
    "as_yolo_cfnext_dilation5": "2.796, 7.5, 94.5",
    "as_yolo_mlff": "3.057, 8.3, 85.2",
    "as_yolo_mlff_max": "3.020, 8.1, 86.4",
    "as_yolo_mlff_average": "3.000, 8.0, 86.7",
    "as_yolo_mlff_transposed": "3.350, 9.5, 78.6",
    "as_yolo_mlff_attention": "3.680, 10.1, 72.1",
    "as_yolo_edsa": "2.707, 6.9, -",
    "mask_rcnn": "-, -, 30.2",
    "transunet": "32.62, 153.7, 24.3",
}
INTRODUCTION = """# Sizes and speeds

`python benchmarks/zoo.py hit_uav` generates this page, on [this hardware](results.md). [Models](models.md) describes
each model, and why some differ from the papers'.

- Parameters and GFLOPs are of the fused network at 640×640, with AID-YOLO's 8 classes or AS-YOLO's 2.
- FPS is the best of a few inference runs on that input at batch size 1, in PyTorch and float32.
  The weights are untrained, so it excludes NMS.
- A step is one training iteration of the `fast` recipe on HIT-UAV, with 16 crops in bfloat16.
  Data time is the fraction of a step spent loading data.
- Timings vary by tens of percent: AID-YOLO's loss ablations are all the same network.
- The papers' FPS are from GPUs, so only their ranking is comparable."""


class MeasurementCompleteError(Exception):
    """Stops training. Its arguments are the seconds per iteration and the fraction spent loading data."""


@HOOKS.register_module()
class StepTimerHook(Hook):
    """Times the iterations after the first, which also initializes kernels."""

    def before_train_iter(self, runner: Any, **_: Any) -> None:
        seconds = runner.train_loop.seconds
        if runner.iter == 1:
            seconds.update(dict.fromkeys(seconds, 0.0))
        elif runner.iter and seconds["steps"] > TRAINING_SECONDS:
            raise MeasurementCompleteError(
                seconds["steps"] / (runner.iter - 1), seconds["data"] / seconds["steps"]
            )


def measure_inference(name: str) -> list[str]:
    class_count = 2 if name in AS_YOLO_PAPER_FIGURES or name.startswith("as_yolo") else 8
    cfg = load_config(name)
    derive_model_config(cfg, class_count, 3)
    torch.manual_seed(0)
    model: Any = build_model(cfg.model)
    model.init_weights()
    predictor = build_predictor(model, [""] * class_count, PreprocessConfig(3))
    complexity = predictor.backend.compute_complexity()
    pixels = np.asarray(generate_image(np.random.default_rng(0), (INPUT_SIZE, INPUT_SIZE))[0])
    latencies: list[float] = []
    while len(latencies) < 3 or sum(latencies) < INFERENCE_SECONDS:
        start_time = time.perf_counter()
        predictor.predict_image(pixels, score_threshold=1)
        latencies.append(time.perf_counter() - start_time)
    fps = 1 / min(latencies)
    return [
        name,
        str(class_count),
        f"{complexity['params'] / 1e6:.2f}",
        f"{complexity['gflops']:.1f}",
        f"{fps:.1f}",
    ]


def measure_training(name: str, data: Path) -> list[str]:
    with tempfile.TemporaryDirectory() as work_directory:
        try:
            mmtiny.train(
                name, data, work_directory, cfg_options={"custom_hooks": [{"type": "StepTimerHook"}]}
            )
        except MeasurementCompleteError as result:
            return [f"{1000 * result.args[0]:,.0f}", f"{result.args[1]:.1%}"]
    raise SystemExit(f"{name} ended before it was timed")


def write_subset(source_root: str, root: Path, annotation_type: str) -> Path:
    """Link a subset of the dataset, which yields equivalent samples and loads faster."""
    dataset = read_dataset(DataOptions.from_layers({"root": source_root, "shapes": annotation_type}))
    for split, images in dataset.splits.items():
        for image in images[::SUBSET_STRIDE]:
            (root / image.name).parent.mkdir(parents=True, exist_ok=True)
            (root / image.name).symlink_to(image.file.absolute())
        write_coco(root / f"{split}.json", images[::SUBSET_STRIDE], dataset.classes)
    return root


def main(source_root: str, *selected_models: str) -> None:
    configure_malloc()
    MMLogger.get_instance("zoo", log_level="ERROR")  # Otherwise every initialized weight is logged.
    common_headers = ["Model", "Classes", "Parameters (M)", "GFLOPs", "FPS"]
    paper_headers = ["Paper's parameters", "Paper's GFLOPs", "Paper's FPS"]
    tables = {
        "models": [[*common_headers, "Step (ms)", "Data time", *paper_headers]],
        "ablations": [[*common_headers, *paper_headers]],
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        data = {
            annotation_type: write_subset(
                source_root, Path(temporary_directory, annotation_type), annotation_type
            )
            for annotation_type in ("boxes", "oriented")
        }
        for category, rows in tables.items():
            for name in list_base_configs(category):
                if selected_models and name not in selected_models:
                    continue
                rows.append(measure_inference(name))
                if category == "models":
                    rows[-1] += measure_training(
                        name, data["oriented" if name.endswith("oriented") else "boxes"]
                    )
                rows[-1] += (AID_YOLO_PAPER_FIGURES | AS_YOLO_PAPER_FIGURES).get(name, "-, -, -").split(", ")
                print(*rows[-1], sep=" | ", flush=True)
    if not selected_models:
        sections = (
            f"## {category.capitalize()}\n\n{format_markdown_table(rows)}"
            for category, rows in tables.items()
        )
        PAGE_PATH.write_text("\n\n".join([INTRODUCTION, *sections]) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
