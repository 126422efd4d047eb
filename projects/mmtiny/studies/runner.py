"""Runs a study: validates it, trains the unfinished runs and writes the report."""

import os
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from mmengine.config import Config

from mmtiny.checkpoints.work_dir import WorkDirectory
from mmtiny.config.dataset import get_annotation_type
from mmtiny.config.migrations import STUDY_SETTINGS_VERSION, migrate_study_settings
from mmtiny.config.redaction import redact_config
from mmtiny.data.dataset import validate_output_outside_dataset
from mmtiny.errors import UserError, format_truncated_list, validate_format_version
from mmtiny.studies.aggregation import collect_results
from mmtiny.studies.budget import MACHINE_FILE
from mmtiny.studies.datasets import FoldData, dataset_exists, prepare_dataset
from mmtiny.studies.examples import EXAMPLES_FILE
from mmtiny.studies.external import evaluate_external_predictions
from mmtiny.studies.report import REPORT_FILES, write_report
from mmtiny.studies.run_result import FAILURE_FILE, RECORD_FILE, load_run_result
from mmtiny.studies.scheduler import execute_runs, plan_worker_environments, select_array_task_runs
from mmtiny.studies.schema import DatasetSpec, Run, Study, get_external_directory
from mmtiny.utils.files import make_absolute_path, read_json, write_json
from mmtiny.utils.hashing import hash_json
from mmtiny.utils.logging import logger
from mmtiny.utils.manifest import ManifestCache
from mmtiny.utils.outputs import OutputJob, adopt_outputs, remove_output

SETTINGS_FILE = "settings.json"
LOCK_FILE = ".lock"
RUN_FILES = (EXAMPLES_FILE, MACHINE_FILE, FAILURE_FILE, RECORD_FILE, SETTINGS_FILE)
STUDY_MARKERS = (f"runs/*/*/*/{SETTINGS_FILE}", f"outside/**/{RECORD_FILE}", f"outside/**/{FAILURE_FILE}")
# `dataset` and `randomness` are validated separately, and `cuda_graphs` affects only the speed.
UNHASHED_KEYS = ("dataset", "randomness", "cuda_graphs")


def run_study(study: Study, work_dir: Path, jobs: int | None) -> dict[str, Any]:
    """Return the summary of `write_report`, with the runs and external predictions that `failed` in this call."""
    work_dir = make_absolute_path(work_dir)
    configs = _load_model_configs(study)
    runs = select_array_task_runs(study.list_runs(), os.environ)
    environments = plan_worker_environments(jobs, torch.cuda.device_count(), os.environ, study.budget)
    for dataset in filter(dataset_exists, study.datasets):
        validate_output_outside_dataset(work_dir, Path(dataset.options["root"]))
    _adopt_unrecorded_files(work_dir)
    # Studies may share a work directory, so the report is not tied to one study's inputs.
    report_job = OutputJob.for_files("compare", *(work_dir / name for name in REPORT_FILES))
    work_dir.mkdir(parents=True, exist_ok=True)
    for dataset in study.datasets:
        with FileLock(work_dir / LOCK_FILE):
            prepare_dataset(dataset, work_dir)
        for fold in dataset.fold_numbers:
            _prepare_fold(study, dataset, fold, configs, work_dir)

    pending_runs = [run for run in runs if not _is_finished(run, work_dir)]
    logger.info(f"{len(runs) - len(pending_runs)} of {len(runs)} runs are finished.")
    execute_runs(pending_runs, work_dir, environments)

    with FileLock(work_dir / LOCK_FILE), report_job:
        comparisons = [collect_results(study, dataset, work_dir) for dataset in study.datasets]
        summary = write_report(study, comparisons, work_dir)
    failed_names = [str(run) for run in pending_runs if (work_dir / run.directory / FAILURE_FILE).exists()]
    for comparison in comparisons:
        failed_names += [
            model.name for model in comparison.models if model.is_external and not model.is_complete
        ]
    return summary | {"failed": failed_names}


def _load_model_configs(study: Study) -> dict[str, Config]:
    """Return the configs by model name. One that does not load is omitted, and fails only its own runs."""
    configs = {}
    errors = []
    for run in study.list_runs()[: len(study.models)]:
        try:
            configs[run.model.name] = run.load_config()
        except UserError as error:
            errors.append(error)
    if not configs:
        raise errors[0]
    oriented_names = [name for name, cfg in configs.items() if get_annotation_type(cfg) == "oriented"]
    if 0 < len(oriented_names) < len(configs):
        raise UserError(
            f"{format_truncated_list(oriented_names)} predict oriented boxes and the other models horizontal ones, "
            "so their metrics cannot be compared. Make two studies."
        )
    batch_sizes = {cfg.batch_size for cfg in configs.values()}
    if study.budget.steps and len(batch_sizes) > 1:
        raise UserError(
            f"A step budget requires one batch size, but the models use {format_truncated_list(sorted(batch_sizes))}. "
            "Use epochs or time."
        )
    return configs


def _adopt_unrecorded_files(work_dir: Path) -> None:
    """Record the files of a study from a release that wrote no manifest, so that it can be resumed."""
    cache = ManifestCache()
    markers = [path for pattern in STUDY_MARKERS for path in sorted(work_dir.glob(pattern))]
    directories = dict.fromkeys(path.parent for path in markers if not cache.get_versions(path))
    if directories:
        adopt_outputs(work_dir / name for name in REPORT_FILES)
    for directory in directories:
        WorkDirectory(directory).adopt_unrecorded_files()
        adopt_outputs(directory / name for name in RUN_FILES)


def _prepare_fold(
    study: Study, dataset: DatasetSpec, fold: int | None, configs: dict[str, Config], work_dir: Path
) -> None:
    """Validate or initialize the fold's run directories, and evaluate its external predictions."""
    runs = [run for run in study.list_runs() if run.dataset is dataset and run.fold == fold]
    fold_data = None
    if dataset_exists(dataset):
        cfg = next(run for run in runs if run.model.name in configs).load_config()
        splits_files = [WorkDirectory(work_dir / run.directory).splits_file for run in runs]
        fold_data = FoldData.from_config(cfg, study.protocol, splits_files)
        for line in fold_data.dataset.format_summary():
            logger.info(line)
    elif not all(_is_finished(run, work_dir) for run in runs):
        raise UserError(
            f"The dataset {dataset.name} is not at {dataset.options.get('root')}. Pass its directory as `data`."
        )
    with FileLock(work_dir / LOCK_FILE):
        for run in runs:
            _prepare_run_directory(run, work_dir / run.directory, fold_data, configs.get(run.model.name))
        if fold_data:
            for external in study.get_external_predictions(dataset):
                directory = work_dir / get_external_directory(external, dataset, fold)
                evaluate_external_predictions(external, study.protocol, fold_data, fold, directory)


def _is_finished(run: Run, work_dir: Path) -> bool:
    """A run that was evaluated under another protocol is unfinished: its weights are evaluated again."""
    directory = work_dir / run.directory
    has_result = load_run_result(directory, run.study.protocol) is not None
    return has_result and not (directory / FAILURE_FILE).exists()


def _prepare_run_directory(run: Run, directory: Path, fold_data: FoldData | None, cfg: Config | None) -> None:
    """Validate the stored settings if `directory` has weights or a record, and otherwise write the run's settings."""
    work_directory = WorkDirectory(directory)
    settings_path = directory / SETTINGS_FILE
    settings = {"version": STUDY_SETTINGS_VERSION, **run.build_settings()}
    hashed_config = None
    # Without the data nothing is trained, so these hashes are skipped and a report can be rebuilt after an upgrade.
    if fold_data and cfg:
        hashed_config = {
            key: value for key, value in redact_config(cfg.to_dict()).items() if key not in UNHASHED_KEYS
        }
        settings |= {"data": hash_json(fold_data.split_hashes), "config": hash_json(hashed_config)}
    if (directory / RECORD_FILE).exists() or work_directory.has_weights():
        stored_settings = migrate_study_settings(read_json(settings_path, dict), hashed_config)
        validate_format_version(settings_path, stored_settings["version"], STUDY_SETTINGS_VERSION)
        if hashed_config and settings["config"] == stored_settings.get("config"):
            del settings[
                "cfg_options"
            ]  # The config includes them, and a release may have spelled them differently.
        for key, value in settings.items():
            if value != stored_settings.get(key):
                setting_name = "data or split" if key == "data" else key
                raise UserError(
                    f"{directory} holds a run with another {setting_name}, which cannot be compared with this "
                    "study's. Choose another `work_dir`, or delete that directory."
                )
    elif not settings_path.exists() or read_json(settings_path, dict) != settings:
        remove_output(work_directory.record_file)  # Resuming would restore the options in it.
        write_json(settings_path, settings)
