"""Verifying an export against its source model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmtiny.data.dataset import Dataset, count_boxes
from mmtiny.data.splits.splitter import select_reported_split
from mmtiny.data.synthetic import generate_image
from mmtiny.errors import UserError
from mmtiny.inference.backends.base import Backend
from mmtiny.inference.predictor import Predictor
from mmtiny.metrics.average_precision import evaluate_detections
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.logging import Progress, logger

MAX_BOX_DIFFERENCE_PX = 0.1
MAX_SCORE_DIFFERENCE = 0.002
PROBE_BATCH_SIZES = {(1023, 517): 1, (96, 64): 3}  # By (width, height).
MAX_INT8_MAP_DROP = 0.015
MIN_BOX_COUNT = 50
MAX_EVALUATED_IMAGES = 1000


def generate_probe_inputs(predictor: Predictor) -> list[NDArray]:
    """Return synthetic (B, H, W, C) uint8 inputs, in shapes other than the traced one."""
    rng = np.random.default_rng(0)
    band_indices = np.arange(predictor.preprocess.channels) % 3
    batches = []
    for size_wh, batch_size in PROBE_BATCH_SIZES.items():
        images = [np.asarray(generate_image(rng, size_wh)[0])[..., band_indices] for _ in range(batch_size)]
        batches.append(np.stack([predictor.pad_image(image) for image in images]))
    return batches


def validate_outputs_match(
    expected_outputs: Sequence[tuple[NDArray, NDArray]], backend: Backend, inputs: Sequence[NDArray]
) -> dict[str, float]:
    """Compare the boxes and scores of every anchor point, before NMS. Returns the maximum differences."""
    differences = [
        list(
            map(_compute_max_difference, backend.run_network(images, low_latency=True), expected, strict=True)
        )
        for images, expected in zip(inputs, expected_outputs, strict=True)
    ]
    box_difference, score_difference = np.max(differences, axis=0).tolist()
    # The negation also rejects NaN.
    if not (box_difference <= MAX_BOX_DIFFERENCE_PX and score_difference <= MAX_SCORE_DIFFERENCE):
        raise UserError(
            f"The export's boxes differ from the model's by up to {box_difference:.3g} px and its scores by "
            f"{score_difference:.3g}; the limits are {MAX_BOX_DIFFERENCE_PX} and {MAX_SCORE_DIFFERENCE}. "
            "Nothing was written. Try another `format`."
        )
    return {"box_difference_px": box_difference, "score_difference": score_difference}


def _compute_max_difference(actual: NDArray, expected: NDArray) -> float:
    return float(np.abs(actual - expected).max()) if actual.shape == expected.shape else np.inf


class AccuracyCheck:
    """Compares the mAP50 of a quantized model with that of `baseline`, over the classes with enough boxes."""

    def __init__(self, baseline: Predictor, dataset: Dataset) -> None:
        self.classes = dataset.classes
        self.images, box_counts = _select_evaluation_images(dataset)
        if not box_counts.any():
            raise UserError(f"{dataset.root} has no boxes to verify INT8 on. Pass annotated `data`.")
        min_box_count = MIN_BOX_COUNT
        if box_counts.max() < MIN_BOX_COUNT:
            logger.warning(
                f"no class has {MIN_BOX_COUNT} boxes, so the INT8 check uses all classes and is noisy."
            )
            min_box_count = 1
        self.evaluated_classes = [
            name for name, count in zip(self.classes, box_counts, strict=True) if count >= min_box_count
        ]
        self.baseline_map50 = self._compute_map50(baseline, "Evaluating FP32")
        if self.baseline_map50 <= MAX_INT8_MAP_DROP:
            logger.warning(
                f"the FP32 mAP50 on this data is {self.baseline_map50:.3f}, so INT8 cannot fail the check."
            )

    def validate_accuracy(self, quantized: Predictor) -> dict[str, Any]:
        """Return the measurements, or raise UserError if mAP50 drops by more than `MAX_INT8_MAP_DROP`."""
        map50 = self._compute_map50(quantized, "Evaluating INT8")
        drop = self.baseline_map50 - map50
        if drop > MAX_INT8_MAP_DROP:
            raise UserError(
                f"INT8 loses {100 * drop:.1f} points of mAP50, from {self.baseline_map50:.3f} to {map50:.3f} "
                f"over {', '.join(self.evaluated_classes)}; the limit is {100 * MAX_INT8_MAP_DROP:g}. "
                "Nothing was written. Calibrate on images like those used for inference, or omit `int8`."
            )
        return {
            "source_mAP50": self.baseline_map50,
            "mAP50": map50,
            "classes": self.evaluated_classes,
            "images": len(self.images),
        }

    def _compute_map50(self, predictor: Predictor, title: str) -> float:
        detections = []
        with Progress(title) as progress:
            for prediction in predictor.predict_records(self.images):
                detections.append(prediction.objects)
                progress.update(len(detections) / len(self.images))
        ground_truth = [image.objects for image in self.images]
        metrics = evaluate_detections(ground_truth, detections, self.classes, predictor.metadata.oriented)
        class_ap50s = [metrics["classes"][name]["AP50"] for name in self.evaluated_classes]
        return float(np.mean([ap50 for ap50 in class_ap50s if ap50 is not None]))


def _select_evaluation_images(dataset: Dataset) -> tuple[Sequence[ImageRecord], NDArray]:
    """Return images and their box count per class: the held-out split, plus train if no class has enough boxes."""
    held_out = dataset.get_split(select_reported_split(dataset, "export"))
    with_train = list({id(image): image for image in [*held_out, *dataset.splits.get("train", ())]}.values())
    for candidates in (held_out, with_train):
        stride = (len(candidates) - 1) // MAX_EVALUATED_IMAGES + 1
        images = candidates[::stride]
        box_counts = count_boxes(images, len(dataset.classes))
        if box_counts.max() >= MIN_BOX_COUNT:
            break
    return images, box_counts
