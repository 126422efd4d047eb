"""Cluster bootstrap confidence intervals: groups of images, such as patients, are resampled with replacement.

Matching is independent across images, so a bootstrap sample only reweights the existing assignments.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, special

from mmtiny.metrics.average_precision import compute_average_precisions
from mmtiny.metrics.froc import FrocSamples, compute_sensitivities, index_by_rate, rank_samples
from mmtiny.metrics.matching import IGNORED, MatchResult
from mmtiny.metrics.protocols import IOU_50_INDEX, IOU_75_INDEX

CONFIDENCE_LEVEL = 0.95
# Longer curves are subsampled to these point counts.
MAX_PR_CURVE_POINTS = 300
MAX_FROC_CURVE_POINTS = 3000


class Bootstrap:
    """Bootstrap samples of the metrics. Equal `group_indices` and `seed` give paired samples for two models.

    Args:
        group_indices: (images,) the group of each image, numbered from 0.
        froc_samples: Defaults to those of `matches`.

    Attributes:
        weights: (groups, 1 + sample_count), the multiplicity of each group. Column 0 is the original dataset.
    """

    def __init__(
        self,
        matches: MatchResult,
        group_indices: NDArray,
        sample_count: int,
        seed: int = 0,
        froc_samples: FrocSamples | None = None,
    ) -> None:
        self.matches = matches
        self.group_indices = group_indices
        self.froc_samples = froc_samples
        self.group_count = group_count = int(group_indices.max()) + 1
        rng = np.random.default_rng(seed)
        weights = np.ones((1 + sample_count, group_count), np.float32)
        for sample_weights in weights[1:]:
            sample_weights[:] = np.bincount(
                rng.integers(group_count, size=group_count), minlength=group_count
            )
        self.weights = np.ascontiguousarray(weights.T)

    def resample_average_precisions(self) -> NDArray:
        """Return AP, shape (IoU thresholds, classes, samples); NaN where a sample has no ground truth of the class."""
        matches = self.matches
        ground_truth = matches.ground_truth[matches.get_required_mask()]
        gt_counts = self._sum_weights(ground_truth.labels, ground_truth.image_indices, matches.class_count)
        ap = np.full((len(matches.assignments), *gt_counts.shape), np.nan)
        for label in np.unique(ground_truth.labels):
            rows = matches.class_slices[label]
            assignments = matches.assignments[:, rows]
            image_indices = matches.detections.image_indices[rows]
            true_positive_ranks = np.flatnonzero((assignments >= 0).any(0))
            bins, bin_count = _bin_ranks(true_positive_ranks, len(image_indices), MAX_PR_CURVE_POINTS)
            # Most detections are false positives at every IoU threshold, so their weights are summed only once.
            all_counts = self._accumulate_weights(bins, image_indices, bin_count)
            for iou_index, assignment in enumerate(assignments):
                detection_counts = all_counts
                is_ignored = assignment == IGNORED
                if is_ignored.any():
                    detection_counts = all_counts - self._accumulate_weights(
                        bins[is_ignored], image_indices[is_ignored], bin_count
                    )
                is_true_positive = assignment >= 0
                occupied_bins, compact_bins = np.unique(bins[is_true_positive], return_inverse=True)
                true_positives = self._accumulate_weights(
                    compact_bins, image_indices[is_true_positive], len(occupied_bins)
                )
                ap[iou_index, label] = matches.protocol.compute_average_precision(
                    true_positives, detection_counts[occupied_bins], gt_counts[label], detection_counts[-1]
                )
        # Correct every sample by the error that subsampling the curve causes on the original dataset.
        subsampling_correction = compute_average_precisions(matches) - ap[..., 0]
        return ap[..., 1:] + subsampling_correction[..., None]

    def resample_sensitivities(self, per_group: bool) -> NDArray:
        """Return sensitivity, shape (rates, samples), at `FALSE_POSITIVE_RATES` per case or per group."""
        froc_samples = self.froc_samples or FrocSamples.from_matches(self.matches)
        order, is_true_positive, operating_ranks = rank_samples(froc_samples)
        image_indices = froc_samples.image_indices[order]
        bins, bin_count = _bin_ranks(operating_ranks, len(order), MAX_FROC_CURVE_POINTS)
        true_positives, false_positives = (
            self._accumulate_weights(bins[mask], image_indices[mask], bin_count)[:-1]
            for mask in (is_true_positive, ~is_true_positive)
        )
        lesion_counts = self._count_items(froc_samples.lesion_image_indices)
        case_counts = self.weights.sum(0) if per_group else self._count_items(froc_samples.case_image_indices)
        return compute_sensitivities(true_positives, false_positives, lesion_counts, case_counts)[:, 1:]

    def _sum_weights(self, bins: NDArray, image_indices: NDArray, bin_count: int) -> NDArray:
        """Return (bin_count, 1 + samples): the weighted item count of each bin, given each item's bin and image."""
        coordinates = (bins, self.group_indices[image_indices])
        counts = sparse.csr_array(
            (np.ones(len(bins), np.float32), coordinates), (bin_count, self.group_count)
        )
        return counts @ self.weights

    def _accumulate_weights(self, bins: NDArray, image_indices: NDArray, bin_count: int) -> NDArray:
        return self._sum_weights(bins, image_indices, bin_count).cumsum(0)

    def _count_items(self, image_indices: NDArray) -> NDArray:
        return self._sum_weights(np.zeros_like(image_indices), image_indices, 1)[0]


def _bin_ranks(boundary_ranks: NDArray, item_count: int, max_boundaries: int) -> tuple[NDArray, int]:
    """Return the bin of each ranked item, and the bin count.

    Bins end at up to `max_boundaries` evenly spaced `boundary_ranks`, which always include the last.
    """
    stride = len(boundary_ranks) // max_boundaries + 1
    boundaries = boundary_ranks[::-1][::stride][::-1]
    return np.searchsorted(boundaries, np.arange(item_count)), len(boundaries) + 1


def average_over_classes(values: NDArray) -> NDArray:
    """Reduce (..., classes, samples) to (..., samples), skipping NaN."""
    class_counts = (~np.isnan(values)).sum(-2)
    return np.where(class_counts, np.nansum(values, -2) / np.maximum(class_counts, 1), np.nan)


def compute_t_quantile(degrees_of_freedom: int) -> np.float64:
    """Return Student's t for a two-sided interval at `CONFIDENCE_LEVEL`."""
    return special.stdtrit(degrees_of_freedom, (1 + CONFIDENCE_LEVEL) / 2)


def compute_interval(estimate: float | None, samples: NDArray, group_count: int) -> list[float] | None:
    """Return the bias-corrected percentile interval [low, high], widened by Student's t for few groups."""
    samples = samples[~np.isnan(samples)]
    if estimate is None or group_count < 2 or len(samples) < 2:
        return None
    below_count = (samples < estimate - 1e-6).sum()
    below_or_tied_count = (samples <= estimate + 1e-6).sum()
    fraction_below = (below_count + below_or_tied_count + 1) / (2 * len(samples) + 2)
    margin = compute_t_quantile(group_count - 1) * np.sqrt(group_count / (group_count - 1))
    quantiles = special.ndtr(2 * special.ndtri(fraction_below) + np.array([-margin, margin]))
    low, high = np.quantile(samples, quantiles)
    return [float(np.clip(low, 0, estimate)), float(max(min(high, 1), estimate))]


def compute_intervals(bootstrap: Bootstrap, metrics: dict[str, Any]) -> dict[str, Any]:
    """Return intervals for mAP, per-class AP and FROC sensitivity, nested like `metrics`."""
    ap = bootstrap.resample_average_precisions()
    mean_ap = average_over_classes(ap)
    group_count = bootstrap.group_count

    def compute_froc_intervals(unit: str) -> dict[str, Any]:
        estimates = metrics["froc"][unit]["sensitivity"].values()
        sensitivities = bootstrap.resample_sensitivities(per_group=unit == "per_patient")
        return index_by_rate(
            compute_interval(estimate, samples, group_count)
            for estimate, samples in zip(estimates, sensitivities, strict=True)
        )

    return {
        "level": CONFIDENCE_LEVEL,
        "draws": ap.shape[2],
        "groups": group_count,
        "mAP": compute_interval(metrics["mAP"], mean_ap.mean(0), group_count),
        "mAP50": compute_interval(metrics["mAP50"], mean_ap[IOU_50_INDEX], group_count),
        "mAP75": compute_interval(metrics["mAP75"], mean_ap[IOU_75_INDEX], group_count),
        "classes": {
            name: {
                "AP": compute_interval(class_metrics["AP"], ap[:, label].mean(0), group_count),
                "AP50": compute_interval(class_metrics["AP50"], ap[IOU_50_INDEX, label], group_count),
            }
            for label, (name, class_metrics) in enumerate(metrics["classes"].items())
        },
        "froc": {
            unit: compute_froc_intervals(unit)
            for unit in ("per_image", "per_patient")
            if unit in metrics["froc"]
        },
    }
