"""`compare`, which runs a study."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmtiny.apis.arguments import StrPath, validate_count
from mmtiny.errors import UserError, format_truncated_list


def compare(
    study: StrPath,
    work_dir: StrPath | None = None,
    *,
    data: StrPath | None = None,
    time: str | float | None = None,
    jobs: int | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Train and evaluate the unfinished runs of a study, and write its report.

    If a run fails, UserError is raised after the other runs have finished and the report is written.

    Args:
        study: A config file, or a name from `list_models`.
        work_dir: The output directory; by default `work_dirs/STUDY`.
        data: The dataset path, for a study with one dataset.
        time: The wall-clock budget per run, as "15m" or in seconds. Overrides the study's budget.
        jobs: The number of concurrent runs; by default one per GPU, or 1.
        cfg_options: Overrides of the study config by dotted key.

    Returns:
        A summary whose `results` has one row per model and dataset.
    """
    summary = run_comparison(study, work_dir, data, time, jobs, cfg_options)
    raise_on_failed_runs(summary)
    return summary


def run_comparison(
    study: StrPath,
    work_dir: StrPath | None,
    data: StrPath | None,
    time: str | float | None,
    jobs: int | None,
    cfg_options: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """`compare` without raising on failed runs, so that the command line can print the summary first."""
    from mmtiny.checkpoints.work_dir import DEFAULT_PARENT_DIRECTORY
    from mmtiny.studies.loader import load_study
    from mmtiny.studies.runner import run_study

    validate_count("jobs", jobs)
    overrides = dict(cfg_options or {})
    if time is not None:
        overrides["budget.time"] = time
    study_config = load_study(study, None if data is None else str(data), overrides)
    study_name = Path(str(study).rpartition("::")[2]).stem
    return run_study(study_config, Path(work_dir or DEFAULT_PARENT_DIRECTORY / study_name), jobs)


def raise_on_failed_runs(summary: dict[str, Any]) -> None:
    if summary["failed"]:
        raise UserError(
            f"These runs failed, so their models have no metrics: {format_truncated_list(summary['failed'])}. "
            "See failure.txt in each run's directory. Repeat the command to retry them."
        )
