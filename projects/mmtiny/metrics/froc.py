"""Free-response ROC (FROC): sensitivity against false positives per case, over all classes at IoU 0.5."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mmtiny.metrics.matching import FALSE_POSITIVE, IGNORED, MatchResult
from mmtiny.metrics.protocols import IOU_50_INDEX

FALSE_POSITIVE_RATES = (0.125, 0.25, 0.5, 1, 2, 4, 8)


@dataclass(frozen=True)
class FrocSamples:
    """The detections and lesions that FROC counts. A case is an image, or a DICOM run under its first frame's index.

    Attributes:
        scores: (N,) for the detections or lesion tracks that are not ignored, as are the next two fields.
        lesion_image_indices: The case of each lesion.
        case_image_indices: All cases, with or without lesions.
        run_count: The number of cases that are DICOM runs.
    """

    scores: NDArray
    is_true_positive: NDArray
    image_indices: NDArray
    lesion_image_indices: NDArray
    case_image_indices: NDArray
    run_count: int = 0

    @classmethod
    def from_matches(cls, matches: MatchResult) -> Self:
        assignment = matches.assignments[IOU_50_INDEX]
        keep_mask = assignment != IGNORED
        return cls(
            matches.detections.scores[keep_mask],
            assignment[keep_mask] != FALSE_POSITIVE,
            matches.detections.image_indices[keep_mask],
            matches.ground_truth.image_indices[matches.get_required_mask()],
            np.arange(matches.image_count),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(
            np.concatenate([part.scores for part in parts]),
            np.concatenate([part.is_true_positive for part in parts]),
            np.concatenate([part.image_indices for part in parts]),
            np.concatenate([part.lesion_image_indices for part in parts]),
            np.concatenate([part.case_image_indices for part in parts]),
            sum(part.run_count for part in parts),
        )

    def drop_images(self, image_indices: Sequence[int]) -> Self:
        keep_mask = ~np.isin(self.image_indices, image_indices)
        return type(self)(
            self.scores[keep_mask],
            self.is_true_positive[keep_mask],
            self.image_indices[keep_mask],
            self.lesion_image_indices[~np.isin(self.lesion_image_indices, image_indices)],
            np.setdiff1d(self.case_image_indices, image_indices),
        )


def rank_samples(samples: FrocSamples) -> tuple[NDArray, NDArray, NDArray]:
    """Return the indices by descending score, their true-positive flags, and the ranks of the operating points.

    No threshold separates equal scores, so a true positive's operating point is the last rank with its score.
    """
    order = np.argsort(-samples.scores, kind="stable")
    negated_scores = -samples.scores[order]
    is_true_positive = samples.is_true_positive[order]
    last_tied_ranks = np.searchsorted(negated_scores, negated_scores[is_true_positive], "right") - 1
    return order, is_true_positive, np.unique(last_tied_ranks)


def compute_sensitivities(
    true_positives: NDArray, false_positives: NDArray, lesion_counts: NDArray, case_counts: NDArray
) -> NDArray:
    """Return (rates, S): the highest sensitivity within each of `FALSE_POSITIVE_RATES`; NaN without lesions.

    `true_positives` and `false_positives` are (K, S) cumulative counts at K operating points, for S samples.
    """
    detected_counts = [
        np.where(false_positives <= rate * case_counts, true_positives, 0).max(0, initial=0)
        for rate in FALSE_POSITIVE_RATES
    ]
    return np.where(lesion_counts > 0, np.array(detected_counts) / np.maximum(lesion_counts, 1), np.nan)


def index_by_rate[T](values: Iterable[T]) -> dict[str, T]:
    return {f"{rate:g}": value for rate, value in zip(FALSE_POSITIVE_RATES, values, strict=True)}


def compute_froc(
    matches: MatchResult, patient_indices: NDArray | None, samples: FrocSamples | None = None
) -> dict[str, Any]:
    """Return the operating points, and the sensitivity at `FALSE_POSITIVE_RATES` per case and per patient.

    Args:
        patient_indices: (images,) the patient of each image. If None, the result has no `per_patient`.
        samples: Defaults to those of `matches`, in which every image is a case.
    """
    samples = samples or FrocSamples.from_matches(matches)
    order, is_true_positive, operating_ranks = rank_samples(samples)
    true_positives = is_true_positive.cumsum()[operating_ranks]
    false_positives = (~is_true_positive).cumsum()[operating_ranks]
    lesion_count = len(samples.lesion_image_indices)
    result: dict[str, Any] = {
        "score": samples.scores[order[operating_ranks]].tolist(),
        "sensitivity": (true_positives / max(lesion_count, 1)).tolist(),
        "false_alarms": false_positives.tolist(),
        "lesions": lesion_count,
        "runs": samples.run_count,
    }
    case_ids_by_unit = {"per_image": np.arange(matches.image_count), "per_patient": patient_indices}
    for unit, case_ids in case_ids_by_unit.items():
        if case_ids is None:
            continue
        case_count = len(np.unique(case_ids[samples.case_image_indices]))
        positive_case_count = len(np.unique(case_ids[samples.lesion_image_indices]))
        sensitivities = compute_sensitivities(
            true_positives[:, None], false_positives[:, None], np.array(lesion_count), np.array(case_count)
        )
        result[unit] = {
            "cases": case_count,
            "negatives": case_count - positive_case_count,
            "sensitivity": index_by_rate(np.nan_to_num(sensitivities[:, 0]).tolist()),
        }
    return result
