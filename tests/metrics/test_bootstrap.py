import numpy as np
import pytest

from mmtiny.metrics.average_precision import compute_average_precisions
from mmtiny.metrics.bootstrap import Bootstrap, average_over_classes, compute_interval
from mmtiny.metrics.froc import compute_froc
from mmtiny.metrics.matching import MatchResult
from mmtiny.metrics.protocols import PROTOCOLS
from mmtiny.structures.instances import IgnoreType, Instances


def sample_patients(rng, patient_count, frame_count, region_fraction=0.0):
    """Return (ground truth, detections) for each frame. A patient's frames share their mean true-positive score."""
    images = []
    for mean_score in rng.normal(1, 0.7, patient_count).repeat(frame_count):
        lesion_count, false_positive_count = rng.poisson(2, 2)
        origins = rng.uniform(0, 500, (lesion_count + false_positive_count, 2))
        boxes = np.c_[origins, origins + 20]
        labels = rng.integers(2, size=len(boxes))
        ignore_types = (rng.random(lesion_count) < region_fraction) * IgnoreType.REGION
        ground_truth = Instances(boxes[:lesion_count], labels[:lesion_count], ignore_types)
        scores = rng.normal(mean_score * (np.arange(len(boxes)) < lesion_count))
        is_detected = rng.random(len(boxes)) < 0.85
        predicted_boxes = boxes + rng.normal(0, 1.5, boxes.shape)
        images.append((ground_truth, Instances.from_detections(predicted_boxes, labels, scores)[is_detected]))
    return images


def match_images(images, protocol_name="default"):
    ground_truth, detections = zip(*images, strict=True)
    return MatchResult(ground_truth, detections, 2, PROTOCOLS[protocol_name], oriented=False)


def resample_map50(bootstrap):
    return average_over_classes(bootstrap.resample_average_precisions())[0]


@pytest.mark.parametrize("protocol_name", PROTOCOLS)
def test_bootstrap_sample_matches_evaluation_of_resampled_patients(protocol_name):
    images = sample_patients(np.random.default_rng(0), 15, frame_count=3, region_fraction=0.2)
    group_indices = np.arange(15).repeat(3)
    bootstrap = Bootstrap(match_images(images, protocol_name), group_indices, sample_count=4)
    ap = bootstrap.resample_average_precisions()
    sensitivities = bootstrap.resample_sensitivities(per_group=False)
    for sample_index, weights in enumerate(bootstrap.weights.T[1:]):
        image_indices = np.arange(45).repeat(weights[group_indices].astype(int))
        matches = match_images([images[index] for index in image_indices], protocol_name)
        # A recall that equals a recall threshold may round to either side of it.
        ap_errors = np.abs(ap[..., sample_index] - compute_average_precisions(matches))
        assert np.median(ap_errors) < 1e-6
        assert ap_errors.max() < 1 / matches.protocol.recall_steps
        expected = compute_froc(matches, None)["per_image"]["sensitivity"]
        assert sensitivities[:, sample_index] == pytest.approx(list(expected.values()))


def test_curve_subsampling_error_is_small_relative_to_bootstrap_deviation(monkeypatch):
    matches = match_images(sample_patients(np.random.default_rng(0), 1500, frame_count=1))
    bootstrap = Bootstrap(matches, np.arange(1500), sample_count=100)
    subsampled = resample_map50(bootstrap)
    monkeypatch.setattr("mmtiny.metrics.bootstrap.MAX_PR_CURVE_POINTS", 10**9)
    exact = resample_map50(bootstrap)
    assert 0 < np.abs(subsampled - exact).max() < 0.15 * exact.std()


def test_interval_coverage_is_nominal_by_patient_and_too_low_by_frame():
    rng = np.random.default_rng(0)
    patient_count = 30
    frame_count = 6
    population = sample_patients(rng, 3000, frame_count)
    population_map50 = compute_average_precisions(match_images(population))[0].mean()
    groupings = {
        "patient": np.arange(patient_count).repeat(frame_count),
        "frame": np.arange(patient_count * frame_count),
    }
    is_covered = {unit: [] for unit in groupings}
    for _ in range(250):
        patient_indices = rng.choice(3000, patient_count, replace=False)
        image_indices = (patient_indices[:, None] * frame_count + np.arange(frame_count)).ravel()
        matches = match_images([population[index] for index in image_indices])
        matches.assignments = matches.assignments[:1]  # Only IoU 0.5, for speed.
        estimate = compute_average_precisions(matches).mean()
        for unit, group_indices in groupings.items():
            bootstrap = Bootstrap(matches, group_indices, sample_count=400)
            low, high = compute_interval(estimate, resample_map50(bootstrap), bootstrap.group_count)
            is_covered[unit].append(low <= population_map50 <= high)
    assert 0.92 <= np.mean(is_covered["patient"]) <= 0.98
    assert np.mean(is_covered["frame"]) < 0.9


def test_interval_is_none_for_one_group():
    assert compute_interval(0.5, np.full(100, 0.5), group_count=1) is None
