"""The log messages before and after training."""

from mmtiny.config.geometry import get_model_levels
from mmtiny.engine.runner import TinyRunner
from mmtiny.inference.backends.pytorch import get_default_device
from mmtiny.utils.logging import logger

MAX_UNASSIGNED_FRACTION = 0.1


def format_run_settings(runner: TinyRunner) -> str:
    """One line with the budget, sample geometry, batch size, optimizer, precision and devices."""
    cfg = runner.cfg
    preprocess = runner.metadata.preprocess
    length = cfg.train_cfg.time if runner.budget.seconds else f"{runner.budget.steps} steps"

    samples = f"{cfg.train_pipeline[0].get('size')} px samples"
    if preprocess.scale != 1:
        samples += f" of images scaled by {preprocess.scale:g}"
    elif preprocess.input_size:
        samples += f" of images resized to {preprocess.input_size} px"
    if levels := get_model_levels(cfg.model):
        samples += f", strides {'/'.join(map(str, levels))}"

    batch = f"batch {cfg.batch_size * cfg.optim_wrapper.get('accumulative_counts', 1)}"
    if runner.optim_wrapper.accumulation_steps > 1:
        batch += f" in {runner.optim_wrapper.accumulation_steps} micro-batches"

    optimizer_config = cfg.optim_wrapper.optimizer
    optimizer = f"{optimizer_config.type} at {optimizer_config.get('lr')}"
    if cfg.get("preset"):
        optimizer += f" (preset {cfg.preset}; preset=None keeps the recipe's)"

    precision = str(runner.dtype or "float32").removeprefix("torch.")
    return (
        f"Training in {runner.work_directory.path} for {length}: {cfg.recipe} recipe, {samples}, {batch}, "
        f"{optimizer}, {precision} on {runner.world_size} × {get_default_device().type}"
    )


def log_training_warnings(runner: TinyRunner) -> None:
    """Report fine-tuning without improvement, an exceeded time budget, and boxes without a positive sample."""
    history = runner.history_hook.history
    best_metrics = runner.checkpoint_hook.best_metrics
    first_validation, *later_validations = history["val"]
    best_trained_map = max((row["mAP"] for row in later_validations), default=0)
    if first_validation["step"] == 0 and best_metrics and best_trained_map < best_metrics["mAP"]:
        logger.info("Fine-tuning did not improve val mAP, so best.pth holds the starting weights.")
    budget = runner.budget
    if budget.seconds and budget.elapsed > budget.seconds:
        logger.warning(
            f"the time budget was too short; the run took {budget.elapsed:.0f} s for {runner.iter} step(s)."
        )
    unassigned_fraction = history["train"][-1].get("unassigned", 0)
    if unassigned_fraction > MAX_UNASSIGNED_FRACTION:
        logger.warning(
            f"{unassigned_fraction:.0%} of boxes are assigned no positive sample. Increase the input resolution."
        )
