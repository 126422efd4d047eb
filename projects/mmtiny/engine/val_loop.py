"""Validation during training."""

import timeit
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from mmengine.dist import broadcast, broadcast_object_list
from mmengine.runner import BaseLoop
from torch.utils.data import DataLoader, Dataset

from mmtiny.checkpoints.checkpoint import Checkpoint
from mmtiny.config.derive import derive_model_config
from mmtiny.config.geometry import get_model_levels
from mmtiny.engine.budget import Budget
from mmtiny.engine.hooks import has_custom_hooks
from mmtiny.evaluation.custom_metrics import (
    build_custom_metrics,
    build_data_sample,
    compute_custom_metrics,
    iter_data_samples,
)
from mmtiny.evaluation.dataset_inference import DatasetPredictions, predict_dataset, predict_with_progress
from mmtiny.evaluation.leakage import compute_leakage_metrics
from mmtiny.inference.predictor import Predictor
from mmtiny.inference.torch_loader import build_predictor
from mmtiny.io.sources import build_file_source
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import IgnoreType
from mmtiny.utils.logging import logger

if TYPE_CHECKING:
    from mmtiny.engine.runner import TinyRunner

PROBE_SIZE = 512
MAX_PROBE_COUNT = 5
MAX_PROBE_SECONDS = 2
# The approximate cost of decoding, NMS and metrics, in addition to the network's.
OVERHEAD_SECONDS_PER_PIXEL = 25e-9
# The fraction of a time budget that one evaluation of each split may take.
MAX_TIME_FRACTIONS = {"val": 0.2, "test": 0.15}


class ValidationDataset(Dataset):
    """`runner.val_dataloader.dataset` for stock hooks: one `DetDataSample` of ground truth per image."""

    def __init__(self, images: Sequence[ImageRecord], classes: Sequence[str]) -> None:
        self.images = images
        self.metainfo = {"classes": tuple(classes)}

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Any:
        return build_data_sample(self.images[index], index)


class ValLoop(BaseLoop):
    """Evaluates the EMA weights with the same `Predictor` as `test` and `predict`.

    Attributes:
        predictions: Those of the last completed validation.
    """

    def __init__(self, runner: TinyRunner, images: Sequence[ImageRecord]) -> None:
        self.dataset = ValidationDataset(images, runner.metadata.classes)
        super().__init__(runner, DataLoader(self.dataset, batch_size=None))
        self.metric_configs = runner.cfg.get("custom_metrics")
        build_custom_metrics(self.metric_configs, runner.metadata.classes)  # Fail before training starts.
        self.custom_metric_names: list[str] = []
        self.predictions: DatasetPredictions | None = None

    @property
    def images(self) -> Sequence[ImageRecord]:
        return self.dataset.images

    def run(self) -> dict[str, Any] | None:
        """Returns the metrics, or None if validation was interrupted."""
        runner = self.runner
        runner.call_hook("before_val")
        runner.call_hook("before_val_epoch")
        predictor = self._build_predictor()
        interrupt_event = runner.train_loop.interrupt_event
        self.predictions = predict_dataset(predictor, self.images, lambda _: not interrupt_event.is_set())
        metrics = None
        if self.predictions:
            self._call_iteration_hooks(self.predictions)
            metrics = self._compute_metrics(predictor, runner.val_split, self.images, self.predictions)
            runner.call_hook("after_val_epoch", metrics=metrics)
        runner.call_hook("after_val")
        return metrics

    def evaluate_checkpoint(self, path: Path, split: str, images: Sequence[ImageRecord]) -> dict[str, Any]:
        """The metrics of one of this run's checkpoints, which may have the initial weights' levels."""
        checkpoint = Checkpoint.load(path)
        metadata = checkpoint.metadata
        cfg = deepcopy(self.runner.cfg)
        levels = get_model_levels(checkpoint.config["model"])
        derive_model_config(cfg, len(metadata.classes), metadata.preprocess.channels, levels)
        with torch.random.fork_rng():
            network = checkpoint.build_model(path, cfg.model)
        predictor = build_predictor(network, metadata.classes, metadata.preprocess)
        return self._compute_metrics(predictor, split, images, predict_with_progress(predictor, images))

    def subsample_to_budget(
        self, budget: Budget, test_images: Sequence[ImageRecord]
    ) -> Sequence[ImageRecord]:
        """Limit the val images to what the time budget allows, and return `test_images` limited likewise.

        Also sets the budget's estimates of the evaluation time.
        """
        runner = self.runner
        predictor = self._build_predictor()
        seconds_per_pixel = [_measure_seconds_per_pixel(predictor) / runner.world_size]
        broadcast_object_list(seconds_per_pixel)
        subsample = partial(_subsample_images, predictor, seconds_per_pixel[0], budget.seconds or 0)
        # Without a val split, the test split is the reported result, so all of it is evaluated.
        image_count = len(self.images) if runner.val_split == "test" else runner.resumed_val_count
        self.dataset.images, budget.validation_seconds = subsample(self.images, runner.val_split, image_count)
        if test_images:
            test_images, test_seconds = subsample(test_images, "test", None)
            budget.final_validation_cost += test_seconds / budget.validation_seconds
        return test_images

    def _build_predictor(self) -> Predictor:
        # Each rank has its own BatchNorm statistics, and those of rank 0 are saved.
        for buffer in self.runner.ema_hook.ema_model.buffers():
            broadcast(buffer)
        snapshot = self.runner.get_validated_snapshot()
        return build_predictor(snapshot.network, self.runner.metadata.classes, snapshot.preprocess)

    def _compute_metrics(
        self, predictor: Predictor, split: str, images: Sequence[ImageRecord], predictions: DatasetPredictions
    ) -> dict[str, Any]:
        detections = predictions.detections
        metadata = predictor.metadata
        leakage_metrics = compute_leakage_metrics(
            self.runner.dataset, split, images, detections, metadata.oriented
        )
        custom_metrics = compute_custom_metrics(self.metric_configs, images, detections, metadata.classes)
        self.custom_metric_names = list(custom_metrics)
        return predictions.compute_metrics(predictor, images) | leakage_metrics | custom_metrics

    def _call_iteration_hooks(self, predictions: DatasetPredictions) -> None:
        """One iteration is one image. The calls follow inference, which is pipelined across images."""
        if not has_custom_hooks(self.runner.hooks):
            return
        for index, sample in enumerate(iter_data_samples(self.images, predictions.detections)):
            batch = {"data_samples": [sample]}
            self.runner.call_hook("before_val_iter", batch_idx=index, data_batch=batch)
            self.runner.call_hook("after_val_iter", batch_idx=index, data_batch=batch, outputs=[sample])


def _subsample_images(
    predictor: Predictor,
    seconds_per_pixel: float,
    budget_seconds: float,
    images: Sequence[ImageRecord],
    split: str,
    image_count: int | None,
) -> tuple[list[ImageRecord], float]:
    """A fixed random subset and its estimated evaluation time.

    Without `image_count`, the subset is the largest within `MAX_TIME_FRACTIONS`, but has at least one object.
    """
    order = np.random.default_rng(0).permutation(len(images))
    sources = (build_file_source(images[index], predictor.preprocess) for index in order)
    cumulative_seconds = np.cumsum(
        [predictor.count_input_pixels(source) * seconds_per_pixel for source in sources]
    )
    has_object = [(images[index].objects.ignore_types == IgnoreType.NONE).any() for index in order]
    min_count = int(np.argmax(has_object)) + 1
    count_within_budget = int((cumulative_seconds <= MAX_TIME_FRACTIONS[split] * budget_seconds).sum())
    image_count = min(image_count or max(count_within_budget, min_count), len(images))
    if image_count < len(images):
        logger.info(
            f"The time budget allows for {image_count} of {len(images)} {split} images; "
            "`mmtiny test` evaluates all of them."
        )
    return [images[index] for index in sorted(order[:image_count])], float(
        cumulative_seconds[image_count - 1]
    )


def _measure_seconds_per_pixel(predictor: Predictor) -> float:
    """Uses score threshold 1, because an untrained network may report a detection at every anchor point."""
    size = predictor.preprocess.fixed_input_size or PROBE_SIZE
    blank_batch = np.zeros((1, size, size, predictor.preprocess.channels), np.uint8)
    run_probe = partial(
        predictor.backend.predict_batch, blank_batch, [(size, size)], score_threshold=1, low_latency=True
    )
    durations = [timeit.timeit(run_probe, number=1)]
    while len(durations) < MAX_PROBE_COUNT and sum(durations) < MAX_PROBE_SECONDS:
        durations.append(timeit.timeit(run_probe, number=1))
    return min(durations) / size**2 + OVERHEAD_SECONDS_PER_PIXEL
