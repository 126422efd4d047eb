"""`test` and `score`, which evaluate a model or its prediction files."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmtiny.apis.arguments import StrPath, build_overrides, to_optional_path
from mmtiny.errors import UserError
from mmtiny.utils.distributed import is_main_process, join_process_group
from mmtiny.utils.logging import logger


def test(
    weights: StrPath,
    data: StrPath | None = None,
    split: str | None = None,
    *,
    config: StrPath | None = None,
    convention: str = "default",
    score_threshold: float | None = None,
    bootstrap: int = 0,
    report: StrPath | None = None,
    work_dir: StrPath | None = None,
    out: StrPath | None = None,
    show_dir: StrPath | None = None,
    show: bool = False,
    wait_time: float = 2,
    tta: bool = False,
    bands: Sequence[int] | None = None,
    gsd: float | None = None,
    scale: float | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    launcher: str = "none",
    overwrite: bool = False,
    allow_burned_in_text: bool = False,
    **dataset: Any,
) -> dict[str, Any]:
    """Evaluate a checkpoint or an export on a dataset.

    Args:
        weights: A checkpoint, an export, or the name of pretrained weights.
        data: A dataset directory or annotation file; by default that of the run that contains `weights`.
        split: By default the test split if mmtiny created it, and otherwise val or the only split.
        config: The model's config file; needed only for custom modules or `custom_metrics`.
        convention: See `score`, also for `score_threshold`, `bootstrap` and `report`.
        work_dir: Write the metrics to `SPLIT_scores.json` in this directory.
        out: Write the detections to this COCO .json or MMDetection .pkl file.
        show_dir: Write visualizations to this directory.
        show: Display each visualization for `wait_time` seconds.
        tta: Use test-time augmentation with a horizontal flip.
        bands: See `Detector`, also for `gsd` and `scale`.
        cfg_options: Config overrides by dotted key.
        launcher: See `train`.
        overwrite: Replace the output of an earlier job with other inputs.
        allow_burned_in_text: Also write the pixels of DICOM files flagged with burned-in text.
        **dataset: Keys of the config's `dataset`, such as `labels` and `fold`.

    Returns:
        The metrics of `score`, plus `params`, `gflops` and `fps`.
    """
    from mmtiny.evaluation.data_selection import load_evaluation_data, load_optional_config
    from mmtiny.evaluation.dataset_inference import evaluate_predictor
    from mmtiny.evaluation.evaluator import EvaluationOptions
    from mmtiny.evaluation.outputs import EvaluationOutputs, show_detections
    from mmtiny.inference.loader import load_predictor
    from mmtiny.inference.weight_files import find_weights_file

    weights_path = Path(weights)
    overrides = build_overrides(cfg_options, data, dataset)
    with join_process_group(launcher):
        options = EvaluationOptions.from_arguments(
            convention,
            score_threshold,
            bootstrap,
            report if is_main_process() else None,
            allow_burned_in_text,
        )
        predictor = load_predictor(weights_path, config, overrides)
        predictor = predictor.with_options(
            bands=bands, gsd=gsd, scale=scale, flip_tta=tta, estimate_scale=True
        )
        loaded_dataset, split = load_evaluation_data(
            weights_path, predictor, config, overrides, split, options.protocol.keep_raw_annotations
        )
        predictor = predictor.with_options(pair=loaded_dataset.pair)
        outputs = EvaluationOutputs(
            find_weights_file(weights_path),
            loaded_dataset.get_split(split),
            split,
            work_dir=to_optional_path(work_dir),
            out=to_optional_path(out),
            show_dir=to_optional_path(show_dir),
            report=to_optional_path(report),
            overwrite=overwrite,
            allow_burned_in_text=allow_burned_in_text,
        )
        custom_metric_configs = load_optional_config(config, overrides).get("custom_metrics")
        with outputs.open_report():
            result = evaluate_predictor(
                predictor, loaded_dataset, split, options, custom_metric_configs=custom_metric_configs
            )
    if is_main_process():
        outputs.write_results(result)
        if show:
            show_detections(result, wait_time)
    return result.metrics


test.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it wherever it is imported.


def score(
    data: StrPath,
    predictions: StrPath,
    split: str | None = None,
    *,
    convention: str = "default",
    score_threshold: float | None = None,
    bootstrap: int = 0,
    report: StrPath | None = None,
    oriented: bool | None = None,
    overwrite: bool = False,
    allow_burned_in_text: bool = False,
    **dataset: Any,
) -> dict[str, Any]:
    """Evaluate prediction files from any detector against a dataset's ground truth.

    Args:
        data: A dataset directory or annotation file.
        predictions: A COCO results file, a COCO dataset whose annotations have a `score`, or a directory of YOLO
            text files.
        split: By default the split that `predict` read, or else val, test or the only one.
        convention: The evaluation protocol: "default", "coco", "voc07", "dota", "soda" or "ultralytics".
        score_threshold: The confidence threshold for precision, recall and the confusion matrix; by default the
            one with the best F1.
        bootstrap: The number of bootstrap samples for the confidence `intervals`.
        report: Write report.html and report.json to this directory.
        oriented: Match by rotated IoU; by default if the predictions are oriented boxes.
        overwrite: Replace the output of an earlier job with other inputs.
        allow_burned_in_text: Also write the pixels of DICOM files flagged with burned-in text.
        **dataset: Keys of a config's `dataset`, such as `labels` and `fold`.

    Returns:
        The metrics, such as `mAP`, `mAP50`, `precision` and `recall`.
    """
    from mmtiny.data.formats.prediction_files import read_predictions
    from mmtiny.data.loading.loader import read_dataset
    from mmtiny.data.options import DataOptions
    from mmtiny.data.splits.splitter import apply_splits_file, select_reported_split
    from mmtiny.evaluation.evaluator import EvaluationOptions, Evaluator
    from mmtiny.evaluation.outputs import create_report_job, list_input_files

    options = EvaluationOptions.from_arguments(
        convention, score_threshold, bootstrap, report, allow_burned_in_text
    )
    keep_raw_annotations = options.protocol.keep_raw_annotations
    prediction_set = read_predictions(Path(predictions))
    if oriented is None:
        oriented = prediction_set.oriented

    data_options = DataOptions.from_layers(
        dataset, {"root": data, "shapes": "oriented" if oriented else "boxes"}
    )
    loaded_dataset = read_dataset(data_options, keep_raw_annotations=keep_raw_annotations)
    loaded_dataset.diagnostics.raise_errors()
    loaded_dataset = apply_splits_file(loaded_dataset, data_options)
    recorded_split = prediction_set.info.get("split")
    split = split or select_reported_split(
        loaded_dataset, "score", str(recorded_split) if recorded_split else None
    )
    images, detections = prediction_set.match_dataset(loaded_dataset, split, keep_raw_annotations)
    for line in loaded_dataset.format_summary():
        logger.info(line)
    has_ground_truth = any(len(image.objects) for image in images)
    if not has_ground_truth or not loaded_dataset.classes:
        raise UserError(
            f"The {split} split of {data} has no boxes to evaluate against. Choose another `split`."
        )

    with ExitStack() as stack:
        if options.report_directory:
            input_files = list_input_files(images, Path(predictions))
            stack.enter_context(create_report_job(options.report_directory, images, input_files, overwrite))
        evaluator = Evaluator(
            loaded_dataset, images, detections, oriented, options, prediction_set.unlabeled_frame_detections
        )
        return evaluator.compute_metrics(split=split)
