"""Train an Ultralytics model from scratch for a fixed time, and save its curve from mmtiny's evaluator.

python benchmarks/peer_training.py hit_uav yolov8n --data DATA --minutes 30 [--tile 160]

Ultralytics uses its defaults, with these changes in its favor: it gets all cores, its learning rate decays within
the time budget, and validation is not timed. With --tile it is tuned like Speck, and tiling is not timed either.
"""

import argparse
import contextlib
import copy
import tempfile
import time
from pathlib import Path
from typing import Any

from curves import save_curve
from support.peers import enable_all_cores, import_ultralytics, load_named_dataset, write_yolo_dataset

from mmtiny.data.dataset import Dataset
from mmtiny.metrics.average_precision import evaluate_detections
from mmtiny.structures.instances import Instances

SNAPSHOT_COUNT = 5
# The default of three warmup epochs would take most of a run.
TILE_SETTINGS = {"warmup_epochs": 0.3, "close_mosaic": 0, "cache": "ram"}
SPECK_NMS_IOU = 0.5


def train_ultralytics(
    model_name: str, yaml_path: Path, minutes: float, tile_size: int | None
) -> tuple[list[tuple[float, Any]], int]:
    """Return (minutes, EMA model) snapshots at even intervals, and the number of training samples processed."""
    model = import_ultralytics().YOLO(f"{model_name}.yaml")
    snapshots: list[tuple[float, Any]] = []
    sample_count = 0
    start_time = time.perf_counter()

    def save_snapshot(trainer: Any) -> None:
        snapshots.append(((time.perf_counter() - start_time) / 60, copy.deepcopy(trainer.ema.ema)))

    def on_batch_end(trainer: Any) -> None:
        nonlocal sample_count
        sample_count += trainer.batch_size
        next_snapshot_seconds = (len(snapshots) + 1) * minutes * 60 / SNAPSHOT_COUNT
        if len(snapshots) < SNAPSHOT_COUNT - 1 and time.perf_counter() - start_time >= next_snapshot_seconds:
            save_snapshot(trainer)

    def on_epoch_end(trainer: Any) -> None:
        if trainer.stop or trainer.epoch + 1 >= trainer.epochs:
            save_snapshot(trainer)
            raise StopIteration  # Skip the final validation.

    model.add_callback("on_train_start", enable_all_cores)
    model.add_callback("on_train_batch_end", on_batch_end)
    model.add_callback("on_train_epoch_end", on_epoch_end)
    settings = {"imgsz": tile_size, **TILE_SETTINGS} if tile_size else {}
    with contextlib.suppress(StopIteration):
        model.train(
            data=yaml_path,
            time=minutes / 60,
            device="cpu",
            val=False,
            plots=False,
            project=yaml_path.parent,
            **settings,
        )
    return snapshots, sample_count


def evaluate_snapshot(model_name: str, network: Any, dataset: Dataset, is_tiled: bool) -> dict[str, Any]:
    model = import_ultralytics().YOLO(f"{model_name}.yaml")
    model.model = network
    model.add_callback("on_predict_start", enable_all_cores)
    images = dataset.get_split("val")
    detections = []
    for image in images:
        settings = {"imgsz": max(image.size_wh), "iou": SPECK_NMS_IOU} if is_tiled else {"imgsz": 640}
        predictions = model.predict(image.file, conf=0.001, verbose=False, **settings)[0].boxes.data.numpy()
        detections.append(
            Instances.from_detections(
                predictions[:, :4].astype(float), predictions[:, 5].astype(int), predictions[:, 4]
            )
        )
    return evaluate_detections([image.objects for image in images], detections, dataset.classes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="the name of a dataset config, such as hit_uav")
    parser.add_argument("model", help="yolov8n or yolo26n")
    parser.add_argument("--data", required=True)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--tile", type=int)
    args = parser.parse_args()
    dataset = load_named_dataset(args.dataset, args.data)
    with tempfile.TemporaryDirectory() as directory:
        yaml_path = write_yolo_dataset(dataset, Path(directory) / "data", args.tile)
        snapshots, sample_count = train_ultralytics(args.model, yaml_path, args.minutes, args.tile)
    points = [
        (minutes, evaluate_snapshot(args.model, network, dataset, bool(args.tile)))
        for minutes, network in snapshots
    ]
    name = f"{args.model}_tiles" if args.tile else args.model
    save_curve(
        args.dataset, name, points, f"ultralytics {import_ultralytics().__version__}", images=sample_count
    )


if __name__ == "__main__":
    main()
