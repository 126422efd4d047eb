"""Evaluation time for 5,000 images and 500,000 detections against MMDetection's CocoMetric, and bootstrap time.

python benchmarks/scoring.py [IMAGES]
"""

import io
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from support.measuring import measure_mmtiny, print_table_row

from mmtiny.data.formats.coco import write_coco
from mmtiny.metrics.average_precision import evaluate_detections
from mmtiny.metrics.bootstrap import Bootstrap
from mmtiny.metrics.matching import MatchResult
from mmtiny.metrics.protocols import PROTOCOLS
from mmtiny.ops.boxes import xywh_to_xyxy
from mmtiny.registry import register_models
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import Instances

SIZE_WH = (640, 640)
DETECTIONS_PER_IMAGE = 100
BOOTSTRAP_SAMPLE_COUNT = 1000


def simulate_image(
    rng: np.random.Generator, class_count: int, mean_object_count: int
) -> tuple[Instances, Instances]:
    """Return the ground truth and the detections: two per object, and random false positives."""
    object_count = min(rng.poisson(mean_object_count), DETECTIONS_PER_IMAGE // 2)
    xywh = np.hstack(
        [
            rng.uniform(0, 500, (DETECTIONS_PER_IMAGE, 2)),
            np.exp(rng.uniform(1.6, 4.8, (DETECTIONS_PER_IMAGE, 2))),
        ]
    )
    labels = rng.integers(class_count, size=DETECTIONS_PER_IMAGE)
    scores = rng.random(DETECTIONS_PER_IMAGE) ** 3
    ground_truth = Instances(
        xywh_to_xyxy(xywh[:object_count]).round(2),
        labels[:object_count].copy(),
        np.zeros(object_count, np.int8),
    )
    matched_xywh = np.tile(xywh[:object_count], (2, 1))
    xywh[: 2 * object_count] = matched_xywh + rng.normal(0, 0.08, matched_xywh.shape) * np.tile(
        matched_xywh[:, 2:], 2
    )
    labels[object_count : 2 * object_count] = labels[:object_count]
    scores[:object_count] = rng.random(object_count) ** 0.5
    return ground_truth, Instances.from_detections(xywh_to_xyxy(xywh).round(2), labels, scores)


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def evaluate_with_coco_metric(
    annotation_path: Path, detections: list[Instances], classes: list[str]
) -> float:
    from mmdet.evaluation import CocoMetric

    with redirect_stdout(io.StringIO()):
        metric = CocoMetric(str(annotation_path), proposal_nums=(1, 10, 100))
        metric.dataset_meta = {"classes": classes}
        for image_id, image_instances in enumerate(detections, 1):
            fields = {
                "bboxes": image_instances.boxes,
                "scores": image_instances.scores,
                "labels": image_instances.labels,
            }
            instances = {name: torch.tensor(values) for name, values in fields.items()}
            metric.process({}, [{"img_id": image_id, "ori_shape": SIZE_WH, "pred_instances": instances}])
        return metric.evaluate(len(detections))["coco/bbox_mAP"]


def compare_evaluators(image_count: int, class_count: int, mean_object_count: int, directory: Path) -> None:
    rng = np.random.default_rng(0)
    classes = [f"c{index}" for index in range(class_count)]
    ground_truth, detections = map(
        list,
        zip(*(simulate_image(rng, class_count, mean_object_count) for _ in range(image_count)), strict=True),
    )
    annotation_path = directory / "data/val.json"
    results_path = directory / "results.json"
    for path, instances in ((annotation_path, ground_truth), (results_path, detections)):
        write_coco(
            path,
            [
                ImageRecord(f"{index}.jpg", image_instances, size_wh=SIZE_WH)
                for index, image_instances in enumerate(instances)
            ],
            classes,
        )
    protocol = PROTOCOLS["coco"]
    reference_seconds, expected = time_call(
        lambda: evaluate_with_coco_metric(annotation_path, detections, classes)
    )
    mmtiny_seconds, metrics = time_call(
        lambda: evaluate_detections(ground_truth, detections, classes, protocol=protocol)
    )
    if abs(metrics["mAP"] - expected) > 6e-4:  # CocoMetric rounds to three decimals.
        raise SystemExit(f"mAP is {metrics['mAP']}, but CocoMetric returns {expected}")
    command_usage = measure_mmtiny("score", annotation_path, results_path, "--convention", "coco")
    matches = MatchResult(ground_truth, detections, class_count, protocol, oriented=False)
    bootstrap_seconds, _ = time_call(
        lambda: Bootstrap(
            matches, np.arange(image_count), BOOTSTRAP_SAMPLE_COUNT
        ).resample_average_precisions()
    )
    print_table_row(
        f"{class_count} classes, {mean_object_count} objects per image",
        f"{reference_seconds:.1f} s",
        f"{mmtiny_seconds:.2f} s ({reference_seconds / mmtiny_seconds:.0f}×)",
        f"{command_usage} ({reference_seconds / command_usage.seconds:.0f}×)",
        f"{bootstrap_seconds:.2f} s ({bootstrap_seconds / mmtiny_seconds:.1f} evaluations)",
    )


def main(image_count: int = 5000) -> None:
    register_models()
    print_table_row(
        "Data",
        "CocoMetric",
        "mmtiny",
        "`mmtiny score`, from files",
        f"{BOOTSTRAP_SAMPLE_COUNT:,} bootstrap samples",
    )
    for class_count, mean_object_count in ((80, 7), (4, 20)):
        with tempfile.TemporaryDirectory() as directory:
            compare_evaluators(image_count, class_count, mean_object_count, Path(directory))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
