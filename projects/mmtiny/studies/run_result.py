"""The record.json of a finished run. The report's tables can be rebuilt from these records alone."""

from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from mmtiny.config.migrations import STUDY_RECORD_VERSION, migrate_study_record
from mmtiny.errors import UserError, validate_format_version
from mmtiny.evaluation.evaluator import Evaluator
from mmtiny.metrics.bootstrap import average_over_classes
from mmtiny.metrics.protocols import IOU_50_INDEX, PROTOCOLS, EvaluationProtocol, ProtocolName
from mmtiny.studies.budget import RunBudget
from mmtiny.studies.datasets import FoldData
from mmtiny.utils.files import read_json

RECORD_FORMAT_NAME = "mmtiny-study-record"
RECORD_FILE = "record.json"
FAILURE_FILE = "failure.txt"
BOOTSTRAP_SAMPLE_COUNT = 1000
# These metrics contain image names, or are large and not used by the report.
OMITTED_METRICS = ("notes", "trained_on", "confusion", "froc", "pr_curves")


class RunResult(msgspec.Struct, kw_only=True):
    """The result of one run, or of one fold's external predictions. It contains no paths or image names.

    Attributes:
        budget: None for external predictions.
        bootstrap_samples: Of mAP50 and mAP. They are paired between runs on the same images.
        group_count: The number of groups that the bootstrap resampled.
        pr_curve: Precision at 101 recall thresholds and IoU 0.5, averaged over the classes.
        history: One entry per validation during training.
    """

    format: str = RECORD_FORMAT_NAME
    version: int = STUDY_RECORD_VERSION
    protocol_name: ProtocolName = msgspec.field(name="protocol")
    budget: RunBudget | None = None
    split_hashes: dict[str, str] = msgspec.field(name="digests")
    metrics: dict[str, Any] = msgspec.field(name="scores")
    bootstrap_samples: dict[str, list[float | None]] = msgspec.field(name="draws")
    group_count: int = msgspec.field(name="groups")
    resampling_unit: str = msgspec.field(name="unit")
    pr_curve: list[float] = msgspec.field(name="precisions")
    warnings: list[str] = msgspec.field(default_factory=list, name="remarks")
    history: list[dict[str, float | None]] = []

    @classmethod
    def from_evaluation(cls, evaluator: Evaluator, metrics: dict[str, Any], fold_data: FoldData) -> Self:
        seed = int(fold_data.split_hashes[fold_data.split], 16)
        bootstrap = evaluator.build_bootstrap(BOOTSTRAP_SAMPLE_COUNT, seed)
        mean_ap = average_over_classes(bootstrap.resample_average_precisions())
        warnings = []
        if training_image_names := metrics.get("trained_on"):
            warnings.append(f"evaluated images that were in the training set: {len(training_image_names)}")
        return cls(
            protocol_name=evaluator.options.protocol.name,
            split_hashes=fold_data.split_hashes,
            metrics={key: value for key, value in metrics.items() if key not in OMITTED_METRICS},
            bootstrap_samples={
                "mAP50": mean_ap[IOU_50_INDEX].round(5).tolist(),
                "mAP": mean_ap.mean(0).round(5).tolist(),
            },
            group_count=bootstrap.group_count,
            resampling_unit=evaluator.resampling_unit,
            pr_curve=np.mean(list(metrics["pr_curves"].values()), axis=0).round(4).tolist(),
            warnings=warnings,
        )

    @property
    def protocol_title(self) -> str:
        return PROTOCOLS[self.protocol_name].format_title(self.metrics["oriented"])


def load_run_result(directory: Path, protocol: EvaluationProtocol) -> RunResult | None:
    """Return the result in `directory`, or None unless it has one that was evaluated under `protocol`."""
    path = directory / RECORD_FILE
    if not path.exists():
        return None
    content = read_json(path, dict)
    validate_format_version(path, content.get("version"), STUDY_RECORD_VERSION)
    try:
        result = msgspec.convert(migrate_study_record(content), RunResult)
    except msgspec.ValidationError as error:
        raise UserError(
            f"{path} is not a valid study record: {error}. Delete it to evaluate the run again."
        ) from None
    return result if result.protocol_name == protocol.name else None
