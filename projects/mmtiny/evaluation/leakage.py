"""The `leakage` entry of the metrics: the count of leaked images, and the metrics without them."""

from collections.abc import Sequence
from typing import Any

from mmtiny.data.dataset import Dataset
from mmtiny.data.splits.leakage import IDENTICAL, NEAR_DUPLICATE, find_leaked_names
from mmtiny.metrics.average_precision import evaluate_detections
from mmtiny.metrics.protocols import DEFAULT_PROTOCOL, EvaluationProtocol
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import Instances

SUBSET_METRICS = ("images", "boxes", "mAP50", "mAP")


def compute_leakage_metrics(
    dataset: Dataset,
    split: str,
    images: Sequence[ImageRecord],
    detections: Sequence[Instances],
    oriented: bool,
    protocol: EvaluationProtocol = DEFAULT_PROTOCOL,
) -> dict[str, Any]:
    """Return `{"leakage": ...}`, or {} if none of `images` is leaked. The result contains no image names.

    Args:
        images: The evaluated images of `split`, in the order of `detections`.
    """
    leaks = find_leaked_names(dataset, split)
    evaluated_names = {image.name for image in images}
    names_by_kind = {kind: evaluated_names.intersection(names) for kind, names in leaks.items()}
    leaked_names = set().union(*names_by_kind.values())
    if not leaked_names:
        return {}

    def evaluate_without(excluded_names: set[str]) -> dict[str, Any] | None:
        indices = [index for index, image in enumerate(images) if image.name not in excluded_names]
        if not indices:
            return None
        ground_truth = [images[index].objects for index in indices]
        subset_detections = [detections[index] for index in indices]
        metrics = evaluate_detections(ground_truth, subset_detections, dataset.classes, oriented, protocol)
        return {key: metrics[key] for key in SUBSET_METRICS}

    leakage = {
        "images": len(leaked_names),
        "evidence": {kind: len(names) for kind, names in names_by_kind.items() if names},
        "rest": evaluate_without(leaked_names),
    }
    duplicate_names = names_by_kind.get(IDENTICAL, set()) | names_by_kind.get(NEAR_DUPLICATE, set())
    if duplicate_names and duplicate_names != leaked_names:
        leakage["without_duplicates"] = evaluate_without(duplicate_names)
    return {"leakage": leakage}
