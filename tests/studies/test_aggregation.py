import numpy as np
import pytest

from mmtiny.metrics.protocols import ProtocolName
from mmtiny.studies.aggregation import ModelResults, compute_estimate
from mmtiny.studies.run_result import RunResult
from mmtiny.studies.tables import _build_leakage_table


def build_model_results(*metrics_by_fold):
    results_by_fold = [
        [
            RunResult(
                protocol_name=ProtocolName.DEFAULT,
                split_hashes={},
                metrics=metrics,
                bootstrap_samples={},
                group_count=1,
                resampling_unit="images",
                pr_curve=[],
            )
        ]
        for metrics in metrics_by_fold
    ]
    return ModelResults("model", results_by_fold=results_by_fold)


@pytest.mark.parametrize("values", [[[0.1, 0.2, 0.3]], [[0.0, 0.2], [0.2, 0.2], [0.1, 0.5]]])
def test_estimate_without_test_set_variance_is_t_interval_over_seeds_or_fold_means(values):
    values = np.array(values)
    estimate = compute_estimate(values, np.zeros((*values.shape, 10)), group_count=50)
    margin = 4.302653 * 0.1 / np.sqrt(3)
    assert estimate.bounds == pytest.approx([0.2 - margin, 0.2 + margin])
    assert estimate.verdict == "unclear"


@pytest.mark.parametrize(("seed_std", "test_set_std"), [(0.02, 0.02), (0.005, 0.02), (0.02, 0.005)])
def test_estimate_has_nominal_coverage(seed_std, test_set_std):
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(1500):
        values = rng.normal(0, test_set_std) + rng.normal(0, seed_std, (1, 3))
        bootstrap_samples = values[..., None] + rng.normal(0, test_set_std, 300)
        low, high = compute_estimate(values, bootstrap_samples, group_count=200).bounds
        is_covered.append(low <= 0 <= high)
    assert 0.92 <= np.mean(is_covered) <= 0.98


def test_leakage_table_distinguishes_no_leakage_from_missing_runs():
    metrics = {"images": 8, "mAP50": 0.6, "mAP": 0.3}
    leaked = build_model_results(metrics | {"leakage": {"images": 3, "rest": {"mAP50": 0.2, "mAP": 0.1}}})
    incomplete = ModelResults("model", missing_reasons=["seed 0 is not finished"])
    assert _build_leakage_table([leaked, build_model_results(metrics), incomplete])[1:] == [
        ["model", "3", "5", "0.200", "0.100"],
        ["model", "0", "8", "0.600", "0.300"],
        ["model", "-", "-", "-", "-"],
    ]


def test_leakage_means_include_folds_without_leakage():
    clean = {"mAP50": 0.6, "mAP": 0.3}
    leaked = {"mAP50": 0.9, "mAP": 0.8, "leakage": {"images": 4, "rest": {"mAP50": 0.2, "mAP": 0.1}}}
    expected = {"leaked_images": 2, "mAP50_rest": 0.4, "mAP_rest": 0.2}
    assert build_model_results(clean, leaked).compute_leakage_means() == pytest.approx(expected)
    assert build_model_results(clean).compute_leakage_means() == dict.fromkeys(expected)
    leaked["leakage"]["rest"] = None
    assert build_model_results(clean, leaked).compute_leakage_means() == dict.fromkeys(expected) | {
        "leaked_images": 2
    }
