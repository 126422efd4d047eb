"""One training run, from its arguments to its metrics."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import barrier, broadcast_object_list

from mmtiny.checkpoints.checkpoint import Checkpoint
from mmtiny.checkpoints.metadata import ModelMetadata
from mmtiny.checkpoints.work_dir import RunRecord, WorkDirectory
from mmtiny.config.dataset import load_config_dataset
from mmtiny.config.derive import derive_config
from mmtiny.config.loader import compose_config, load_config, locate_config
from mmtiny.config.validation import validate_config
from mmtiny.data.dataset import UNSPLIT, Dataset, validate_output_outside_dataset
from mmtiny.data.loading.loader import validate_has_boxes
from mmtiny.data.options import DataOptions
from mmtiny.data.pipeline.image_cache import ImageCache
from mmtiny.data.pipeline.training_dataset import TrainingDataset
from mmtiny.data.splits.leakage import audit_training_data
from mmtiny.data.splits.splitter import ensure_train_val_splits, select_reported_split, write_splits
from mmtiny.engine.budget import Budget
from mmtiny.engine.resume import ResumePoint
from mmtiny.engine.run_summary import format_run_settings, log_training_warnings
from mmtiny.engine.runner import TinyRunner
from mmtiny.errors import UserError
from mmtiny.evaluation.dataset_inference import DatasetPredictions
from mmtiny.io.sources import build_file_source, compute_training_scale
from mmtiny.registry import register_models
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.distributed import is_main_process
from mmtiny.utils.files import make_absolute_path, write_json
from mmtiny.utils.logging import logger
from mmtiny.zoo.configs import CONFIG_DIRECTORY

PATH_OVERRIDES = ("dataset.root", "dataset.splits")


@dataclass
class TrainingResult:
    """The result of `train_model`.

    Attributes:
        metrics: The metrics of best.pth, with their `split` and the `work_dir`.
        last_val_predictions: The detections of last.pth on the complete val split, if this call computed them.
    """

    metrics: dict[str, Any]
    last_val_predictions: DatasetPredictions | None


def train_model(
    model: str | Path,
    work_dir: Path | None,
    recipe: str | None,
    overrides: Mapping[str, Any],
    resume: bool | Path,
    start_time: float,
) -> TrainingResult:
    """Train `model`, and evaluate its best checkpoint.

    Args:
        overrides: Config values by dotted key.
        resume: True resumes from the work directory's last.pth, and a path from that file. Omitted arguments
            default to those of the resumed run.
        start_time: The `time.monotonic()` from which a time budget counts.

    Raises:
        KeyboardInterrupt: The run was interrupted, and last.pth was saved.
    """
    overrides = {
        key: str(make_absolute_path(value)) if key in PATH_OVERRIDES else value
        for key, value in overrides.items()
    }
    explicit_path = work_dir or compose_config(model, recipe, overrides).get("work_dir")
    if not explicit_path and isinstance(resume, Path):
        explicit_path = resume.parent
    work_directory = _select_work_directory(explicit_path, Path(model).stem, bool(resume))
    resumed_directory = WorkDirectory(resume.parent) if isinstance(resume, Path) else work_directory
    resume_point = ResumePoint.find(resume, work_directory)
    record = resumed_directory.read_record() if resume else None
    if record:
        recipe = recipe or record.recipe
        overrides = record.overrides | overrides

    cfg = _load_run_config(model, recipe, overrides, resume_point)
    initial_checkpoint = None
    if cfg.load_from and not (resume_point and resume_point.has_started):
        initial_checkpoint = Checkpoint.load(Path(cfg.load_from))
    pretrained = False if resume_point or initial_checkpoint else cfg.pretrained

    resumed_record = record if resume_point else None
    dataset = _load_training_data(cfg, resumed_directory.splits_file if resumed_record else None)
    dataset, image_hashes = _audit_dataset(dataset, initial_checkpoint, resume_point)
    if not explicit_path:
        validate_output_outside_dataset(work_directory.path, dataset.root)
    metadata = _derive_metadata(cfg, dataset, image_hashes, resume_point)
    reported_split = select_reported_split(
        dataset, "train", resumed_record.default_split if resumed_record else None
    )
    if reported_split == "test":
        validate_has_boxes(dataset, reported_split)

    resumes_in_place = (
        resume_point is not None and resumed_directory.path.resolve() == work_directory.path.resolve()
    )
    with work_directory.acquire_lock(resumes_in_place) if is_main_process() else nullcontext():
        barrier()
        runner = _build_runner(
            cfg, work_directory, dataset, metadata, initial_checkpoint, pretrained, start_time
        )
        if is_main_process():
            write_splits(work_directory.splits_file, [dataset.splits])
            options = DataOptions.from_layers(cfg.dataset, {"root": make_absolute_path(cfg.dataset.root)})
            work_directory.write_record(
                RunRecord(
                    recipe=recipe,
                    overrides=overrides,
                    dataset=options.to_dict(),
                    default_split=reported_split,
                )
            )
        return _train_and_evaluate(runner, resume_point, reported_split)


def _select_work_directory(explicit_path: str | Path | None, model_name: str, resume: bool) -> WorkDirectory:
    """Without `explicit_path`, every rank uses the default that rank 0 selects."""
    if explicit_path:
        return WorkDirectory(Path(explicit_path))
    directories = [WorkDirectory.find_default(model_name, resume)]
    broadcast_object_list(directories)
    return directories[0]


def _load_run_config(
    model: str | Path, recipe: str | None, overrides: Mapping[str, Any], resume_point: ResumePoint | None
) -> Config:
    if resume_point is None:
        cfg = load_config(model, recipe, overrides)
    else:
        cfg = compose_config(model, recipe, overrides)
        validate_config(cfg.to_dict(), resume_point.checkpoint.config)
        if locate_config(str(model)).resolve().is_relative_to(CONFIG_DIRECTORY.resolve()):
            resume_point.restore_batch_size(cfg, overrides)
    if cfg.get("replaced_keys") and not cfg.get("derived"):
        logger.info(
            f"{model} is a stock config. mmtiny uses its model, and replaces {', '.join(cfg.replaced_keys)}."
        )
    if overrides.get("pretrained"):
        if overrides.get("load_from"):
            raise UserError("`weights` also initializes the backbone. Omit `pretrained`.")
        cfg.load_from = None  # In an earlier run's config, it refers to that run's initialization.
    return cfg


def _load_training_data(cfg: Config, splits_file: Path | None) -> Dataset:
    """The dataset with only its train, val and test splits. `splits_file` holds those of a resumed run."""
    dataset = load_config_dataset(cfg)
    validate_has_boxes(dataset, UNSPLIT)
    split_options = {"splits": splits_file, "fold": 1} if splits_file else {}
    dataset = ensure_train_val_splits(dataset, DataOptions.from_layers(cfg.dataset, split_options))
    dataset.splits = {
        name: dataset.splits[name] for name in ("train", "val", "test") if name in dataset.splits
    }
    return dataset


def _audit_dataset(
    dataset: Dataset, initial_checkpoint: Checkpoint | None, resume_point: ResumePoint | None
) -> tuple[Dataset, dict[str, Any]]:
    """Check for data leakage and empty splits. Returns the dataset and the hash fields of `ModelMetadata`."""
    previous_metadata = None
    inherited_hashes: list[str] = []
    if resume_point:
        previous_metadata = resume_point.checkpoint.metadata
        inherited_hashes = previous_metadata.inherited_hashes
    elif initial_checkpoint:
        previous_metadata = initial_checkpoint.metadata
        inherited_hashes = sorted(previous_metadata.all_train_hashes)
    is_resumed = resume_point is not None
    dataset, train_hashes, perceptual_hashes = audit_training_data(dataset, previous_metadata, is_resumed)
    dataset.report_missing_classes("train")
    for line in dataset.format_summary():
        logger.info(line)
    for split in ("train", "val" if "val" in dataset.splits else "test"):
        validate_has_boxes(dataset, split)
    return dataset, {
        "train_hashes": train_hashes,
        "inherited_hashes": inherited_hashes,
        "perceptual_hashes": perceptual_hashes,
    }


def _derive_metadata(
    cfg: Config, dataset: Dataset, image_hashes: dict[str, Any], resume_point: ResumePoint | None
) -> ModelMetadata:
    """Complete `cfg` in place, and check that a resumed run has the same settings."""
    preprocess = derive_config(cfg, dataset, resume_point.checkpoint.config if resume_point else None)
    if resume_point:
        preprocess = resume_point.restore_preprocess(preprocess)
    metadata = ModelMetadata(list(cfg.dataset.classes), preprocess, **image_hashes)
    if resume_point:
        resume_point.validate_same_settings(cfg, metadata)
    return metadata


def _build_runner(
    cfg: Config,
    work_directory: WorkDirectory,
    dataset: Dataset,
    metadata: ModelMetadata,
    initial_checkpoint: Checkpoint | None,
    pretrained: bool | str,
    start_time: float,
) -> TinyRunner:
    register_models()
    image_cache = ImageCache(
        dataset.get_split("train"), metadata.preprocess, cfg.cache_gb * 1e9, work_directory.path
    )
    load_polygons = cfg.dataset.shapes != "boxes"
    try:
        train_dataset = TrainingDataset(
            image_cache, cfg.train_pipeline, cfg.randomness.seed, load_polygons, cfg.dataset.classes
        )
        budget = Budget(**cfg.budget, start_time=start_time)
        return TinyRunner(
            cfg, work_directory, budget, train_dataset, dataset, metadata, initial_checkpoint, pretrained
        )
    except (KeyError, TypeError, ValueError, ImportError, AssertionError) as error:
        raise UserError(f"The config cannot be used: {type(error).__name__}: {error}") from error


def _train_and_evaluate(
    runner: TinyRunner, resume_point: ResumePoint | None, reported_split: str
) -> TrainingResult:
    test_images: Sequence[ImageRecord] = []
    if reported_split != runner.val_split:
        test_images = runner.dataset.get_split("test")
    with runner.exit_stack:
        has_remaining_steps = resume_point is None or resume_point.restore_runner(runner)
        if runner.budget.seconds:
            test_images = runner.val_loop.subsample_to_budget(runner.budget, test_images)
        if resume_point:
            resume_point.update_best_metrics(runner)
        if has_remaining_steps:
            _run_training(runner)
    has_complete_val_split = runner.val_split == "val" and (
        len(runner.val_loop.images) == len(runner.dataset.get_split("val"))
    )
    predictions = runner.val_loop.predictions if has_complete_val_split else None
    return TrainingResult(_write_final_metrics(runner, test_images), predictions)


def _run_training(runner: TinyRunner) -> None:
    preprocess = runner.metadata.preprocess
    for (
        image
    ) in runner.val_loop.images:  # Fail on a corrupt file before training, not at the first validation.
        preprocess.read_image(image.file, image.frame)
        compute_training_scale(build_file_source(image, preprocess), preprocess)
    logger.info(format_run_settings(runner))
    runner.train()
    if not runner.train_loop.is_finished:
        logger.info(
            f"Stopped at step {runner.iter} and saved {runner.work_directory.last_checkpoint}. "
            "Add `resume=True` to continue."
        )
        barrier()
        raise KeyboardInterrupt
    log_training_warnings(runner)


def _write_final_metrics(runner: TinyRunner, test_images: Sequence[ImageRecord]) -> dict[str, Any]:
    """Write and return the metrics of best.pth: on `test_images` if there are any, else from validation."""
    if test_images:
        barrier()
        metrics = runner.val_loop.evaluate_checkpoint(
            runner.work_directory.best_checkpoint, "test", test_images
        )
        metrics["split"] = "test"
    else:
        metrics = {**(runner.checkpoint_hook.best_metrics or {}), "split": runner.val_split}
    metrics["notes"] = runner.dataset.diagnostics.format_lines()
    if is_main_process():
        write_json(runner.work_directory.metrics_file, metrics, indent=1)
    return metrics | {"work_dir": str(runner.work_directory.path)}
