"""Means and paired differences over a study's runs, with intervals that cover seed and test-set variance."""

from collections.abc import Iterator
from copy import replace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmtiny.errors import UserError
from mmtiny.metrics.bootstrap import compute_t_quantile
from mmtiny.studies.run_result import FAILURE_FILE, RunResult, load_run_result
from mmtiny.studies.schema import DatasetSpec, Run, Study, get_external_directory


@dataclass
class Estimate:
    mean: float
    bounds: list[float] | None

    @property
    def verdict(self) -> str:
        """For a difference from the baseline: "unclear" unless the interval excludes zero."""
        low, high = self.bounds or (0, 0)
        if low > 0:
            return "better"
        return "worse" if high < 0 else "unclear"


def compute_estimate(values: NDArray, bootstrap_samples: NDArray, group_count: int) -> Estimate:
    """Return the mean with a t interval on the sum of two variances, by the Cochran-Cox approximation.

    One variance is between runs or, with several folds, between fold means, since seeds share their fold's data.
    The other is the bootstrap variance of the mean.

    Args:
        values: (folds, seeds) metric values, or paired differences.
        bootstrap_samples: (folds, seeds, samples) of the same.
        group_count: The number of resampled groups, over all folds.
    """
    mean = float(values.mean())
    sample_means = bootstrap_samples.mean((0, 1))
    sample_means = sample_means[~np.isnan(sample_means)]
    if group_count < 2 or len(sample_means) < 2:
        return Estimate(mean, None)
    replicates = values.mean(1) if len(values) > 1 else values[0]
    components = []  # (variance, degrees of freedom)
    if len(replicates) > 1:
        components.append((replicates.var(ddof=1) / len(replicates), len(replicates) - 1))
    components.append((sample_means.var() * group_count / (group_count - 1), group_count - 1))
    total_variance = sum(variance for variance, _ in components)
    if not total_variance:
        return Estimate(mean, [mean, mean])
    t_quantile = (
        sum(variance * compute_t_quantile(degrees) for variance, degrees in components) / total_variance
    )
    margin = float(t_quantile * np.sqrt(total_variance))
    return Estimate(mean, [mean - margin, mean + margin])


@dataclass
class ModelResults:
    """One model's results on one dataset. If a run is missing there are no means, which could be biased.

    Attributes:
        directories: By fold and then by seed, as are `results_by_fold`. External predictions have one per fold.
        missing_reasons: One message for each run without a result.
    """

    name: str
    directories: list[list[Path]] = field(default_factory=list)
    is_external: bool = False
    results_by_fold: list[list[RunResult]] = field(default_factory=list)
    missing_reasons: list[str] = field(default_factory=list)

    @property
    def results(self) -> list[RunResult]:
        return [result for fold_results in self.results_by_fold for result in fold_results]

    @property
    def is_complete(self) -> bool:
        return not self.missing_reasons

    def compute_mean(self, *key_path: str) -> float | None:
        """Average the metric at `key_path` over the runs that have it."""
        values: list[Any] = [result.metrics for result in self.results]
        for key in key_path:
            values = [value.get(key) for value in values if value is not None]
        values = [value for value in values if value is not None]
        return float(np.mean(values)) if values and self.is_complete else None

    def compute_leakage_means(self) -> dict[str, float | None]:
        """Return the mean count of leaked images, and the mean mAP50 and mAP of the other images.

        The values are None if no run reports a leak, and a metric is None if a run has no image left to evaluate.
        """
        means: dict[str, float | None] = dict.fromkeys(("leaked_images", "mAP50_rest", "mAP_rest"))
        if self.compute_mean("leakage", "images") is None:
            return means
        leakages = [
            result.metrics.get("leakage", {"images": 0, "rest": result.metrics}) for result in self.results
        ]
        means["leaked_images"] = float(np.mean([leakage["images"] for leakage in leakages]))
        for key in ("mAP50", "mAP"):
            values = [(leakage["rest"] or {}).get(key) for leakage in leakages]
            means[f"{key}_rest"] = None if None in values else float(np.mean(np.array(values)))
        return means

    def estimate_metric(self, key: str) -> Estimate | None:
        if not self.is_complete:
            return None
        return self._compute_clipped_estimate(*self._stack_metric(key), lower_limit=0)

    def estimate_difference(self, key: str, baseline: ModelResults) -> Estimate | None:
        """Estimate this model's metric minus the baseline's, paired by fold, seed and bootstrap sample."""
        if baseline is self or not (self.is_complete and baseline.is_complete):
            return None
        values, samples = self._stack_metric(key)
        baseline_values, baseline_samples = baseline._stack_metric(key)
        return self._compute_clipped_estimate(
            values - baseline_values, samples - baseline_samples, lower_limit=-1
        )

    def _stack_metric(self, key: str) -> tuple[NDArray, NDArray]:
        """Return the (folds, seeds) values and their (folds, seeds, samples) bootstrap samples."""
        values = [[result.metrics[key] for result in results] for results in self.results_by_fold]
        samples = [[result.bootstrap_samples[key] for result in results] for results in self.results_by_fold]
        return np.array(values), np.array(samples, float)

    def _compute_clipped_estimate(self, values: NDArray, samples: NDArray, lower_limit: int) -> Estimate:
        group_count = sum(results[0].group_count for results in self.results_by_fold)
        estimate = compute_estimate(values, samples, group_count)
        if estimate.bounds:
            estimate.bounds = np.clip(estimate.bounds, lower_limit, 1).tolist()
        return estimate


@dataclass
class Comparison:
    """All models' results on one dataset, in the study's order."""

    dataset: DatasetSpec
    models: list[ModelResults]
    baseline: ModelResults

    @property
    def complete_models(self) -> list[ModelResults]:
        return [model for model in self.models if model.is_complete]

    @property
    def has_leakage(self) -> bool:
        return any(model.compute_mean("leakage", "images") for model in self.models)


def collect_results(study: Study, dataset: DatasetSpec, work_dir: Path) -> Comparison:
    """Read the records of `dataset`, and validate that they are comparable."""
    models = []
    for spec in study.models:
        model = ModelResults(spec.name)
        for fold in dataset.fold_numbers:
            runs = [Run(study, spec, dataset, fold, seed) for seed in study.seeds]
            _append_fold(model, {run.replicate_name: run.directory for run in runs}, study, work_dir)
        models.append(model)
    for external in study.get_external_predictions(dataset):
        model = ModelResults(external.name, is_external=True)
        for fold in dataset.fold_numbers:
            name = f"fold {fold}" if fold else "evaluation"
            _append_fold(model, {name: get_external_directory(external, dataset, fold)}, study, work_dir)
        models.append(model)
    baseline = next(model for model in models if model.name == study.baseline)
    comparison = Comparison(dataset, models, baseline)
    _validate_comparable(comparison)
    return comparison


def _append_fold(
    model: ModelResults, directories_by_name: dict[str, Path], study: Study, work_dir: Path
) -> None:
    """Read one fold's results from directories relative to `work_dir`."""
    results = []
    for name, directory in directories_by_name.items():
        if (work_dir / directory / FAILURE_FILE).exists():
            # The cause is not quoted, because its file names can identify patients.
            model.missing_reasons.append(f"{name} failed; see {(directory / FAILURE_FILE).as_posix()}")
        elif result := load_run_result(work_dir / directory, study.protocol):
            results.append(result)
        else:
            model.missing_reasons.append(f"{name} is not finished")
    model.results_by_fold.append(results)
    model.directories.append([work_dir / directory for directory in directories_by_name.values()])


def _validate_comparable(comparison: Comparison) -> None:
    first_seen: dict[tuple[str, int | None], tuple[str, object]] = {}
    for model in comparison.models:
        for fold_index, results in enumerate(model.results_by_fold):
            conditions = [condition for result in results for condition in _iter_conditions(result)]
            for name, value in conditions:
                is_per_fold = name == "split"
                key = (name, fold_index if is_per_fold else None)
                first_model_name, first_value = first_seen.setdefault(key, (model.name, value))
                if value != first_value:
                    values = "" if is_per_fold else f" ('{first_value}' and '{value}')"
                    raise UserError(
                        f"Runs of {first_model_name} and {model.name} on {comparison.dataset.name} differ in their "
                        f"{name}{values}, so they cannot be compared. Delete the directories of the mismatched runs."
                    )


def _iter_conditions(result: RunResult) -> Iterator[tuple[str, object]]:
    """Yield the name and value of each condition that comparable results share, where it is recorded."""
    yield "box type", "oriented" if result.metrics["oriented"] else "horizontal"
    if budget := result.budget:
        # The processor is compared separately, because early records omit it.
        machine = budget.machine
        yield "budget", replace(budget, machine=machine and replace(machine, processor=None))
        if machine and machine.processor:
            yield "processor", machine.processor
    yield "split", result.split_hashes
