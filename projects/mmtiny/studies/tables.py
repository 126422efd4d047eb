"""Formats a comparison as text tables, captions and CSV rows."""

from collections.abc import Iterator
from typing import Any

from mmtiny.evaluation.tables import FEW_GROUPS_WARNING, MIN_RELIABLE_GROUP_COUNT, Rows, format_metric
from mmtiny.metrics.bootstrap import CONFIDENCE_LEVEL
from mmtiny.studies.aggregation import Comparison, Estimate, ModelResults
from mmtiny.studies.schema import Study

# Column titles by metric key. Only the primary metrics have intervals.
PRIMARY_METRICS = {"mAP50": "mAP50", "mAP": "mAP50-95"}
SECONDARY_METRICS = {
    "precision": "P",
    "recall": "R",
    "mAP_small": "APs",
    "mAP_medium": "APm",
    "mAP_large": "APl",
}
ACCURACY_TITLE = "Accuracy"


def build_tables(comparison: Comparison) -> dict[str, Rows]:
    """Return the tables by title. Only the last one, with speed, differs between repetitions of a study."""
    trained_models = [model for model in comparison.models if not model.is_external]
    external_models = [model for model in comparison.models if model.is_external]
    tables = {
        ACCURACY_TITLE: _build_accuracy_table(trained_models, comparison.baseline),
        "By size and class": _build_detail_table(trained_models, comparison),
    }
    if external_models:
        tables["External predictions, with unknown training and budget"] = _build_accuracy_table(
            external_models, comparison.baseline
        )
        tables["External predictions, by size and class"] = _build_detail_table(external_models, comparison)
    if comparison.has_leakage:
        tables["Data leakage: accuracy without the images that are related to the training data"] = (
            _build_leakage_table(comparison.models)
        )
    tables["Size and speed"] = _build_cost_table(trained_models)
    return tables


def _build_accuracy_table(models: list[ModelResults], baseline: ModelResults) -> Rows:
    header = ["Model", "Runs"]
    for title in PRIMARY_METRICS.values():
        header += [title, f"{title} \N{MINUS SIGN} {baseline.name}"]
    rows = [header]
    for model in models:
        run_count = len(model.results)
        expected_count = sum(map(len, model.directories))
        row = [model.name, str(run_count) if model.is_complete else f"{run_count} of {expected_count}"]
        for key in PRIMARY_METRICS:
            estimate = model.estimate_metric(key)
            row.append(format_metric(estimate.mean, estimate.bounds) if estimate else "-")
            row.append(_format_difference(model.estimate_difference(key, baseline)))
        rows.append(row)
    return rows


def _build_detail_table(models: list[ModelResults], comparison: Comparison) -> Rows:
    complete_models = comparison.complete_models
    classes = list(complete_models[0].results[0].metrics["classes"]) if complete_models else []
    rows = [["Model", *SECONDARY_METRICS.values(), *(f"AP50 {name}" for name in classes)]]
    for model in models:
        means = [model.compute_mean(key) for key in SECONDARY_METRICS]
        means += [model.compute_mean("classes", name, "AP50") for name in classes]
        rows.append([model.name, *map(format_metric, means)])
    return rows


def _build_leakage_table(models: list[ModelResults]) -> Rows:
    """Leakage depends on each model's training images, so the rows can cover different images."""
    rows = [["Model", "Leaked images", "Remaining images", *PRIMARY_METRICS.values()]]
    for model in models:
        image_count = model.compute_mean("images")
        if image_count is None:
            rows.append([model.name, *["-"] * (len(rows[0]) - 1)])
            continue
        means = model.compute_leakage_means()
        leaked_count = means["leaked_images"] or 0
        counts = [f"{round(count, 1):g}" for count in (leaked_count, image_count - leaked_count)]
        metrics = [
            means[f"{key}_rest"] if leaked_count else model.compute_mean(key) for key in PRIMARY_METRICS
        ]
        rows.append([model.name, *counts, *map(format_metric, metrics)])
    return rows


def _build_cost_table(models: list[ModelResults]) -> Rows:
    rows = [
        [
            model.name,
            _format_number(model.compute_mean("params"), decimals=2, unit=1e6),
            _format_number(model.compute_mean("gflops"), decimals=1),
            _format_number(model.compute_mean("fps"), decimals=1),
            model.results[0].metrics["backend"] if model.results else "-",
            _format_number(_average_final_history_value(model, "step"), decimals=0),
            _format_number(_average_final_history_value(model, "seconds"), decimals=1, unit=60),
        ]
        for model in models
    ]
    return [["Model", "Parameters (M)", "GFLOPs", "FPS", "Backend", "Steps", "Minutes"], *rows]


def _format_difference(estimate: Estimate | None) -> str:
    if estimate is None:
        return "-"
    bounds = f" [{estimate.bounds[0]:+.3f}, {estimate.bounds[1]:+.3f}]" if estimate.bounds else ""
    return f"{estimate.mean:+.3f}{bounds} {estimate.verdict}"


def _format_number(value: float | None, decimals: int, unit: float = 1) -> str:
    return "-" if value is None else f"{value / unit:.{decimals}f}"


def _average_final_history_value(model: ModelResults, key: str) -> float | None:
    values = [result.history[-1][key] or 0 for result in model.results if result.history]
    return sum(values) / len(values) if values and model.is_complete else None


def describe_conditions(study: Study, comparison: Comparison) -> list[str]:
    """Return sentences on the protocol, the budget, the intervals and the speed measurement."""
    results = [result for model in comparison.models if not model.is_external for result in model.results]
    if not results:
        return []
    result = results[0]
    metrics = result.metrics
    folds = comparison.dataset.fold_numbers
    run_count = len(study.seeds) * len(folds)

    weights = "the weights that were best on val" if metrics["split"] == "test" else "the last weights"
    image_count = (
        f"{metrics['images']} images in one fold" if len(folds) > 1 else f"{metrics['images']} images"
    )
    replicates = f"{'seeds' if len(study.seeds) > 1 else 'seed'} {', '.join(map(str, study.seeds))}"
    if folds != [None]:
        replicates += f" on folds {', '.join(map(str, folds))}"
    variance_sources = f"a bootstrap of {result.group_count} {result.resampling_unit}"
    if run_count > 1:
        variance_sources = f"the runs and {variance_sources}"
    intervals = [f"Brackets are {CONFIDENCE_LEVEL:.0%} confidence intervals over {variance_sources}."]
    if result.group_count * len(folds) < MIN_RELIABLE_GROUP_COUNT:
        intervals.append(FEW_GROUPS_WARNING)
    if run_count == 1:
        intervals.append("With one run they omit seed variance, which is often larger.")
    return [
        f"The metric is {result.protocol_title}, for {weights}, on the {metrics['split']} split ({image_count}).",
        f"Each model trained for {result.budget} with the {study.recipe} recipe, with {replicates}.",
        " ".join(intervals),
        f"P and R are at each run's best F1. GFLOPs are at {metrics['gflops_input_size']} px, and FPS is at "
        f"batch size 1 on {metrics['device']}.",
    ]


def iter_warnings(comparison: Comparison) -> Iterator[str]:
    if comparison.has_leakage:
        yield "The accuracy includes images that are related to the training data; see the data leakage table."
    for model in comparison.models:
        for reason in model.missing_reasons:
            yield f"{model.name} has no metrics, because {reason}"
        for warning in dict.fromkeys(warning for result in model.results for warning in result.warnings):
            yield f"{model.name}: {warning}"


def build_result_row(comparison: Comparison, model: ModelResults) -> dict[str, Any]:
    """Return a row of results.csv. Unknown values are None."""
    result = model.results[0] if model.results else None
    row: dict[str, Any] = {
        "dataset": comparison.dataset.name,
        "model": model.name,
        "outside": model.is_external,
        "runs": len(model.results),
        "missing": len(model.missing_reasons),
        "split": result.metrics["split"] if result else None,
        "convention": result.protocol_title if result else None,
        "budget": str(result.budget) if result and result.budget else None,
    }
    for key in PRIMARY_METRICS:
        row |= _flatten_estimate(key, model.estimate_metric(key))
        row |= _flatten_estimate(f"{key}_difference", model.estimate_difference(key, comparison.baseline))
    row |= {key: model.compute_mean(key) for key in (*SECONDARY_METRICS, "params", "gflops")}
    row |= model.compute_leakage_means()
    return {key: round(value, 5) if isinstance(value, float) else value for key, value in row.items()}


def _flatten_estimate(column: str, estimate: Estimate | None) -> dict[str, float | None]:
    low, high = estimate.bounds if estimate and estimate.bounds else (None, None)
    return {column: estimate.mean if estimate else None, f"{column}_low": low, f"{column}_high": high}


def iter_run_rows(study: Study, comparison: Comparison) -> Iterator[dict[str, Any]]:
    """Yield the rows of runs.csv, for the complete models."""
    for model in comparison.complete_models:
        seeds = [None] if model.is_external else study.seeds
        for fold, results in zip(comparison.dataset.fold_numbers, model.results_by_fold, strict=True):
            for seed, result in zip(seeds, results, strict=True):
                final_validation = result.history[-1] if result.history else {}
                yield {
                    "dataset": comparison.dataset.name,
                    "model": model.name,
                    "fold": fold,
                    "seed": seed,
                    **{key: result.metrics.get(key) for key in (*PRIMARY_METRICS, *SECONDARY_METRICS, "fps")},
                    "steps": final_validation.get("step"),
                    "seconds": final_validation.get("seconds"),
                }
