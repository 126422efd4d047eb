"""Coverage of the 95% bootstrap confidence intervals, on simulated detectors.

python benchmarks/interval_coverage.py [TRIALS]
"""

import sys

import numpy as np
from support.measuring import print_table_row

from mmtiny.metrics.average_precision import compute_average_precisions
from mmtiny.metrics.bootstrap import Bootstrap, average_over_classes, compute_interval
from mmtiny.metrics.froc import FALSE_POSITIVE_RATES, compute_froc
from mmtiny.metrics.matching import MatchResult
from mmtiny.metrics.protocols import PROTOCOLS
from mmtiny.structures.instances import Instances

POPULATION_IMAGE_COUNT = 40_000
BOOTSTRAP_SAMPLE_COUNT = 1000
FALSE_POSITIVES_PER_IMAGE = 0.5
RECALL = 0.85
# The number of patients in a sample, and of images per patient.
SAMPLE_SIZES = ((50, 1), (300, 1), (30, 6), (10, 6))

type Patient = list[tuple[Instances, Instances]]
"""The ground truth and the detections of each image."""


def simulate_image(rng: np.random.Generator, score_margin: float) -> tuple[Instances, Instances]:
    """About two lesions of two classes, and two false positives whose mean score is lower by `score_margin`."""
    lesion_count, false_positive_count = rng.poisson(2, 2)
    box_count = lesion_count + false_positive_count
    corners = rng.uniform(0, 500, (box_count, 2))
    boxes = np.hstack([corners, corners + 20])
    labels = rng.integers(2, size=box_count)
    scores = rng.normal(score_margin * (np.arange(box_count) < lesion_count))
    detected_mask = rng.random(box_count) < RECALL
    detections = Instances.from_detections(boxes + rng.normal(0, 1.5, boxes.shape), labels, scores)
    ground_truth = Instances(boxes[:lesion_count], labels[:lesion_count], np.zeros(lesion_count, np.int8))
    return ground_truth, detections[detected_mask]


def simulate_population(rng: np.random.Generator, images_per_patient: int) -> list[Patient]:
    """The score margin varies by patient, so one patient's images are correlated."""
    score_margins = rng.normal(1, 0.7, POPULATION_IMAGE_COUNT // images_per_patient)
    return [[simulate_image(rng, margin) for _ in range(images_per_patient)] for margin in score_margins]


def evaluate_patients(patients: list[Patient]) -> tuple[MatchResult, list[float]]:
    """Return the matches, and mAP50, mAP and the FROC sensitivity."""
    ground_truth, detections = zip(*(pair for patient in patients for pair in patient), strict=True)
    matches = MatchResult(ground_truth, detections, 2, PROTOCOLS["default"], oriented=False)
    precisions = compute_average_precisions(matches)
    sensitivities = compute_froc(matches, None)["per_image"]["sensitivity"]
    return matches, [precisions[0].mean(), precisions.mean(), sensitivities[str(FALSE_POSITIVES_PER_IMAGE)]]


def compute_intervals(patients: list[Patient], seed: int) -> np.ndarray:
    """(3, 2) lower and upper bounds for the metrics of `evaluate_patients`."""
    matches, estimates = evaluate_patients(patients)
    patient_indices = np.arange(len(patients)).repeat(len(patients[0]))
    bootstrap = Bootstrap(matches, patient_indices, BOOTSTRAP_SAMPLE_COUNT, seed)
    mean_aps = average_over_classes(bootstrap.resample_average_precisions())
    sensitivities = bootstrap.resample_sensitivities(per_group=False)
    samples = (
        mean_aps[0],
        mean_aps.mean(0),
        sensitivities[FALSE_POSITIVE_RATES.index(FALSE_POSITIVES_PER_IMAGE)],
    )
    return np.array(
        [
            compute_interval(estimate, values, len(patients))
            for estimate, values in zip(estimates, samples, strict=True)
        ]
    )


def main(trial_count: int = 1000) -> None:
    rng = np.random.default_rng(0)
    print_table_row("Sample", "mAP50", "mAP50-95", f"Sensitivity at {FALSE_POSITIVES_PER_IMAGE}")
    populations = {
        count: simulate_population(rng, count) for count in sorted({count for _, count in SAMPLE_SIZES})
    }
    for patient_count, images_per_patient in SAMPLE_SIZES:
        population = populations[images_per_patient]
        _, true_metrics = evaluate_patients(population)
        is_covered = []
        for trial in range(trial_count):
            patients = [population[index] for index in rng.integers(len(population), size=patient_count)]
            low, high = compute_intervals(patients, seed=trial).T
            is_covered.append((low <= true_metrics) & (true_metrics <= high))
        if images_per_patient == 1:
            title = f"{patient_count} images"
        else:
            title = f"{patient_count} patients with {images_per_patient} images each"
        print_table_row(title, *(f"{coverage:.1%}" for coverage in np.mean(is_covered, axis=0)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
