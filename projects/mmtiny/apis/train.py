"""`train` and `demo`."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import Any

from mmtiny.apis.arguments import StrPath, build_overrides, to_optional_path
from mmtiny.apis.evaluate import test
from mmtiny.apis.predict import predict
from mmtiny.errors import build_missing_extra_error
from mmtiny.utils.distributed import join_process_group
from mmtiny.utils.logging import logger
from mmtiny.utils.process import pause_gc

DEMO_IMAGE_COUNTS = {"train": 240, "val": 24, "test": 40}
DEMO_STEPS = 400


def train(
    model: StrPath,
    data: StrPath | None = None,
    work_dir: StrPath | None = None,
    *,
    recipe: str | None = None,
    time: str | float | None = None,
    weights: StrPath | None = None,
    pretrained: bool | StrPath = False,
    seed: int | None = None,
    resume: bool | StrPath = False,
    amp: bool | None = None,
    tensorboard: bool = False,
    auto_scale_lr: bool = False,
    cfg_options: Mapping[str, Any] | None = None,
    launcher: str = "none",
    **dataset: Any,
) -> dict[str, Any]:
    """Train a model, and write best.pth, last.pth, training curves and the resolved config.

    Args:
        model: A config file, or a name from `list_models`.
        data: A dataset directory or annotation file; by default the config's.
        work_dir: The output directory; by default a new one in `work_dirs`.
        recipe: The training recipe, "fast" or "paper"; by default the config's, or else "fast".
        time: The wall-clock budget of the whole run, as "15m" or in seconds.
        weights: Fine-tune this checkpoint or these pretrained weights, whose classes may differ.
        pretrained: Initialize the backbone with timm's weights: downloaded if True, or read from this file.
        seed: The random seed; by default the config's.
        resume: Resume from last.pth in `work_dir` if True, or from this checkpoint.
        amp: Use automatic mixed precision; by default on devices where it is faster.
        tensorboard: Also log to TensorBoard.
        auto_scale_lr: Scale the learning rate with `batch_size`.
        cfg_options: Config overrides by dotted key.
        launcher: The multi-GPU job launcher: "none", "pytorch", "slurm" or "mpi". torchrun is detected.
        **dataset: Keys of the config's `dataset`, such as `labels` and `fold`.

    Returns:
        The metrics of the best checkpoint, with the evaluated `split` and the `work_dir`.
    """
    start_time = monotonic()
    if tensorboard and find_spec("tensorboard") is None:
        raise build_missing_extra_error("`tensorboard=True`", "tensorboard", "tensorboard")
    with pause_gc():
        from mmtiny.engine.training import train_model

    config_values = {
        "train_cfg.time": time,
        "load_from": weights,
        "pretrained": pretrained or None,
        "randomness.seed": seed,
        "amp": amp,
        "auto_scale_lr.enable": auto_scale_lr or None,
        "visualizer.vis_backends": [{"type": "TensorboardVisBackend"}] if tensorboard else None,
    }
    overrides = build_overrides(cfg_options, data, dataset, config_values)
    if resume == "auto":  # MMDetection's spelling of True.
        resume = True
    resume_from = resume if isinstance(resume, bool) else Path(resume)
    with join_process_group(launcher):
        return train_model(
            model, to_optional_path(work_dir), recipe, overrides, resume_from, start_time
        ).metrics


def demo(
    work_dir: StrPath | None = None, *, model: StrPath = "as_yolo", seed: int = 0, steps: int = DEMO_STEPS
) -> dict[str, Any]:
    """Generate a synthetic dataset, train on it, and evaluate and visualize its test split.

    Args:
        work_dir: The output directory; by default a new one in `work_dirs`.
        model: A config file, or a name from `list_models`.
        seed: The random seed of the dataset and of training.
        steps: The number of training iterations.

    Returns:
        The metrics on the test split.
    """
    from mmtiny.checkpoints.work_dir import WorkDirectory
    from mmtiny.data.synthetic import write_scenes
    from mmtiny.utils.outputs import OutputJob, stage_directory

    work_directory = (
        WorkDirectory(Path(work_dir)) if work_dir else WorkDirectory.find_default("demo", resume=False)
    )
    data_directory = work_directory.path / "synthetic_scenes"
    prediction_directory = work_directory.path / "predictions"
    logger.info(
        "The demo's dataset is synthetic: its metrics show that training works, not accuracy on real data."
    )
    with work_directory.acquire_lock(resume=False):
        OutputJob("predict", prediction_directory).validate_no_other_files()
        job = OutputJob("demo", data_directory)
        job.validate_no_other_files()
        with stage_directory(job) as staging_directory:
            write_scenes(staging_directory, DEMO_IMAGE_COUNTS, seed=seed)

    cfg_options = {
        "crop_size": 96,
        "train_cfg.max_iters": steps,
        "train_cfg.val_interval": max(steps // 4, 1),
    }
    train(model, data_directory, work_directory.path, seed=seed, cfg_options=cfg_options)
    metrics = test(work_directory.best_checkpoint, data_directory, "test")
    predict(work_directory.best_checkpoint, data_directory / "test", prediction_directory)
    logger.info(f"See {prediction_directory / 'pictures'} and {work_directory.curves_file}.")
    return metrics
