"""Evaluates another tool's predictions in the same way as a study's runs."""

from dataclasses import replace
from pathlib import Path

from mmtiny.data.formats.prediction_files import read_predictions
from mmtiny.errors import OutputError, UserError
from mmtiny.evaluation.evaluator import EvaluationOptions, Evaluator
from mmtiny.metrics.protocols import EvaluationProtocol
from mmtiny.studies.datasets import FoldData
from mmtiny.studies.examples import write_examples
from mmtiny.studies.run_result import FAILURE_FILE, RECORD_FILE, RunResult
from mmtiny.studies.schema import ExternalPredictions
from mmtiny.utils.diagnostics import Diagnostics
from mmtiny.utils.files import make_absolute_path, write_json
from mmtiny.utils.logging import logger
from mmtiny.utils.outputs import remove_output, write_output


def evaluate_external_predictions(
    external: ExternalPredictions,
    protocol: EvaluationProtocol,
    fold_data: FoldData,
    fold: int | None,
    directory: Path,
) -> None:
    """Write `RECORD_FILE` to `directory`, or `FAILURE_FILE` if the predictions are unusable."""
    remove_output(directory / FAILURE_FILE)
    dataset = replace(fold_data.dataset, diagnostics=Diagnostics(), missing_images=[])
    try:
        predictions = read_predictions(make_absolute_path(external.predictions.replace("{fold}", str(fold))))
        images, detections = predictions.match_dataset(dataset, fold_data.split)
        evaluator = Evaluator(
            dataset,
            images,
            detections,
            fold_data.oriented,
            EvaluationOptions(protocol),
            predictions.unlabeled_frame_detections,
        )
        metrics = evaluator.compute_metrics(split=fold_data.split)
        write_examples(directory, evaluator, metrics["score_threshold"], preprocess=None)
    except OutputError:
        raise
    except (UserError, OSError) as error:
        write_output(directory / FAILURE_FILE, str(error))
        logger.warning(f"cannot evaluate {external.name}: {error}")
        return
    for line in metrics["notes"]:
        logger.info(f"{external.name}: {line}")
    result = RunResult.from_evaluation(evaluator, metrics, fold_data)
    result.warnings = [
        f"{diagnostic.message}: {diagnostic.count}" for diagnostic in dataset.diagnostics.values()
    ]
    write_json(directory / RECORD_FILE, result)
