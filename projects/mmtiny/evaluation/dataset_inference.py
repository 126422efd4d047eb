"""Inference on a dataset split, sharded across ranks, and its evaluation."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from mmtiny.data.dataset import Dataset
from mmtiny.data.loading.loader import validate_has_boxes
from mmtiny.data.splits.leakage import TrainingHashes, report_model_leaks
from mmtiny.evaluation.custom_metrics import compute_custom_metrics
from mmtiny.evaluation.dicom_runs import predict_unlabeled_frames
from mmtiny.evaluation.evaluator import EvaluationOptions, Evaluator
from mmtiny.inference.predictor import Predictor
from mmtiny.metrics.average_precision import evaluate_detections
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import Instances
from mmtiny.utils.distributed import gather_shards, get_rank_and_world_size
from mmtiny.utils.logging import Progress, logger


@dataclass
class DatasetPredictions:
    """The detections of each image, and one process's `fps` from decoded pixels to final boxes at batch size 1."""

    detections: list[Instances]
    fps: float

    def compute_metrics(self, predictor: Predictor, images: Sequence[ImageRecord]) -> dict[str, Any]:
        """Evaluate under the default protocol."""
        ground_truth = [image.objects for image in images]
        return evaluate_detections(
            ground_truth, self.detections, predictor.classes, predictor.metadata.oriented
        )


@dataclass
class EvaluationResult:
    """`predicted_images` are the evaluated images, with their detections as `objects`."""

    metrics: dict[str, Any]
    predicted_images: list[ImageRecord]
    predictor: Predictor
    evaluator: Evaluator


def predict_dataset(
    predictor: Predictor, images: Sequence[ImageRecord], should_continue: Callable[[float], bool]
) -> DatasetPredictions | None:
    """Run inference on `images`, sharded across ranks.

    `should_continue` receives the completed fraction. Returns None if it returns False on any rank.
    """
    rank, world_size = get_rank_and_world_size()
    shard = images[rank::world_size]
    shard_detections: list[Instances] = []
    elapsed_seconds = 0.0
    with closing(predictor.predict_records(shard, low_latency=True)) as predictions:
        while len(shard_detections) < len(shard) and should_continue(len(shard_detections) / len(shard)):
            prediction = next(predictions)
            shard_detections.append(prediction.objects)
            elapsed_seconds += prediction.elapsed_seconds
    detections_by_rank, seconds_by_rank = zip(
        *gather_shards((shard_detections, elapsed_seconds)), strict=True
    )
    if sum(map(len, detections_by_rank)) < len(images):
        return None
    detections = [detections_by_rank[index % world_size][index // world_size] for index in range(len(images))]
    return DatasetPredictions(detections, fps=len(images) / (sum(seconds_by_rank) or math.inf))


def predict_with_progress(predictor: Predictor, images: Sequence[ImageRecord]) -> DatasetPredictions:
    """Run `predict_dataset` to completion, with a progress bar."""
    with Progress("Testing") as progress:

        def update_progress(completed_fraction: float) -> bool:
            progress.update(completed_fraction)
            return True

        predictions = predict_dataset(predictor, images, update_progress)
    assert predictions is not None
    return predictions


def evaluate_predictor(
    predictor: Predictor,
    dataset: Dataset,
    split: str,
    options: EvaluationOptions,
    predictions: DatasetPredictions | None = None,
    custom_metric_configs: Sequence[Mapping[str, Any]] | None = None,
) -> EvaluationResult:
    """Evaluate `predictor` on `split`.

    Args:
        predictions: If given, inference is skipped.
        custom_metric_configs: A config's `custom_metrics`, whose values are added to the metrics.
    """
    images = dataset.get_split(split)
    metadata = predictor.metadata
    backend = predictor.backend
    validate_has_boxes(dataset, split)
    training_image_names = report_model_leaks(dataset, split, TrainingHashes.from_model(metadata))
    complexity = backend.compute_complexity()
    predictor = predictor.with_estimated_scales(images)
    predictions = predictions or predict_with_progress(predictor, images)
    evaluator = Evaluator(
        dataset,
        images,
        predictions.detections,
        metadata.oriented,
        options,
        unlabeled_frames=predict_unlabeled_frames(predictor, images),
        predict_threshold=metadata.score_threshold,
    )
    custom_metrics = compute_custom_metrics(
        custom_metric_configs, images, predictions.detections, dataset.classes
    )
    for name, value in custom_metrics.items():
        logger.info(f"{name}: {value:.4f}")
    metrics = evaluator.compute_metrics(
        predictor.preprocess,
        split=split,
        trained_on=training_image_names,
        **complexity,
        fps=predictions.fps,
        device=backend.device,
        backend=backend.name,
        **custom_metrics,
    )
    predicted_images = [
        replace(image, objects=detections)
        for image, detections in zip(images, predictions.detections, strict=True)
    ]
    return EvaluationResult(metrics, predicted_images, predictor, evaluator)
