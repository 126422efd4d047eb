"""Computes all metrics that `test`, `score` and studies report for one set of detections."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from mmtiny.data.dataset import Dataset
from mmtiny.data.splits.grouping import compute_group_indices, has_patient_ids
from mmtiny.errors import UserError
from mmtiny.evaluation.dicom_runs import build_run_samples
from mmtiny.evaluation.leakage import compute_leakage_metrics
from mmtiny.io.preprocessing import PreprocessConfig
from mmtiny.io.privacy import SOURCES_FILE, pseudonymize_images, write_sources
from mmtiny.metrics.average_precision import compute_metrics, compute_operating_point, compute_pr_curves
from mmtiny.metrics.error_analysis import BACKGROUND, compute_confusion_matrix
from mmtiny.metrics.froc import FrocSamples, compute_froc
from mmtiny.metrics.matching import MatchResult
from mmtiny.metrics.protocols import EvaluationProtocol, get_protocol
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import Instances
from mmtiny.utils.files import write_json
from mmtiny.utils.logging import logger

if TYPE_CHECKING:
    from mmtiny.metrics.bootstrap import Bootstrap

MIN_BOOTSTRAP_SAMPLES = 100
MAX_BOOTSTRAP_SAMPLES = 10_000
REPORT_FILE = "report.html"
METRICS_FILE = "report.json"


@dataclass(frozen=True)
class EvaluationOptions:
    """How to evaluate, and where to write the report.

    Attributes:
        score_threshold: For precision, recall and the confusion matrix. The default maximizes the mean F1.
        bootstrap_sample_count: 0 disables the confidence intervals.
        report_directory: If set, `REPORT_FILE` and `METRICS_FILE` are written to it.
        allow_burned_in_text: Whether the report may show DICOM frames that are flagged with burned-in text.
    """

    protocol: EvaluationProtocol
    score_threshold: float | None = None
    bootstrap_sample_count: int = 0
    report_directory: Path | None = None
    allow_burned_in_text: bool = False

    @classmethod
    def from_arguments(
        cls,
        convention: str,
        score_threshold: float | None,
        bootstrap: int,
        report: str | Path | None,
        allow_burned_in_text: bool = False,
    ) -> Self:
        """Validate the arguments of `mmtiny.test` and `mmtiny.score`."""
        if score_threshold is not None and not math.isfinite(score_threshold):
            raise UserError(f"`score_threshold` is {score_threshold}. Use a finite score, such as 0.25.")
        if bootstrap and not MIN_BOOTSTRAP_SAMPLES <= bootstrap <= MAX_BOOTSTRAP_SAMPLES:
            raise UserError(
                f"`bootstrap` is {bootstrap}. Use from {MIN_BOOTSTRAP_SAMPLES} to {MAX_BOOTSTRAP_SAMPLES} samples."
            )
        report_directory = Path(report) if report else None
        return cls(
            get_protocol(convention), score_threshold, bootstrap, report_directory, allow_burned_in_text
        )


class Evaluator:
    """Matches `detections`, one entry per image, to the ground truth of `images`.

    Args:
        unlabeled_frames: The other frames of DICOM runs, with their detections as `objects`. Only FROC uses them.
        predict_threshold: The model's default score threshold in `predict`, if known.
    """

    def __init__(
        self,
        dataset: Dataset,
        images: Sequence[ImageRecord],
        detections: Sequence[Instances],
        oriented: bool,
        options: EvaluationOptions,
        unlabeled_frames: Sequence[ImageRecord] = (),
        predict_threshold: float | None = None,
    ) -> None:
        self.dataset = dataset
        self.oriented = oriented
        self.options = options
        self.unlabeled_frames = unlabeled_frames
        self.predict_threshold = predict_threshold
        order = list(range(len(images)))
        if options.protocol.keep_raw_annotations and all(
            str(image.source_id).isdecimal() for image in images
        ):
            # pycocotools breaks ties between scores by image id.
            order.sort(key=lambda index: int(str(images[index].source_id)))
        self.images = [images[index] for index in order]
        self.detections = [detections[index] for index in order]
        ground_truth = [image.objects for image in self.images]
        self.matches = MatchResult(
            ground_truth, self.detections, len(dataset.classes), options.protocol, oriented
        )

    @cached_property
    def group_indices(self) -> NDArray:
        return compute_group_indices(self.images, self.dataset.group_by)

    @cached_property
    def froc_samples(self) -> FrocSamples:
        return build_run_samples(
            self.matches, self.images, self.detections, self.unlabeled_frames, self.predict_threshold
        )

    @property
    def has_patient_groups(self) -> bool:
        if self.dataset.group_by:
            return self.dataset.group_by not in ("image", "study", "series")
        return has_patient_ids(self.images)

    @property
    def resampling_unit(self) -> str:
        """The display name of the groups that the bootstrap resamples."""
        if self.group_indices.max() + 1 == len(self.images):
            return "images"
        if self.dataset.group_by:
            return "groups"
        return "patients" if self.has_patient_groups else "scenes or sequences"

    def build_bootstrap(self, sample_count: int, seed: int = 0) -> Bootstrap:
        from mmtiny.metrics.bootstrap import Bootstrap  # Deferred, because SciPy is slow to import.

        return Bootstrap(self.matches, self.group_indices, sample_count, seed, self.froc_samples)

    def compute_metrics(
        self, preprocess: PreprocessConfig | None = None, *, split: str, **extra_entries: Any
    ) -> dict[str, Any]:
        """Return the metrics together with `extra_entries`, and write the report if the options request one.

        Args:
            preprocess: How the model reads images, so that the report shows the same pixels.
        """
        matches = self.matches
        classes = self.dataset.classes
        options = self.options
        patient_indices = self._get_patient_indices()
        metrics = compute_metrics(matches, classes, options.score_threshold)
        metrics |= {"split": split, **extra_entries}
        # The leakage check adds diagnostics, so it precedes `notes`.
        metrics |= compute_leakage_metrics(
            self.dataset, split, self.images, self.detections, self.oriented, options.protocol
        )
        metrics["notes"] = self.dataset.diagnostics.format_lines()
        curves = zip(classes, compute_pr_curves(matches).round(5), strict=True)
        metrics["pr_curves"] = {name: curve.tolist() for name, curve in curves if not np.isnan(curve[0])}
        confusion_matrix = compute_confusion_matrix(matches, metrics["score_threshold"] or 0)
        metrics["confusion"] = {"classes": [*classes, BACKGROUND], "counts": confusion_matrix.tolist()}
        metrics["froc"] = compute_froc(matches, patient_indices, self.froc_samples)
        if self.predict_threshold is not None:
            metrics["at_predict_threshold"] = compute_operating_point(
                matches, classes, self.predict_threshold
            )
        if options.bootstrap_sample_count:
            from mmtiny.metrics.bootstrap import compute_intervals

            bootstrap = self.build_bootstrap(options.bootstrap_sample_count)
            metrics["intervals"] = compute_intervals(bootstrap, metrics) | {"unit": self.resampling_unit}
        if options.report_directory:
            self._write_report(options.report_directory, metrics, preprocess)
        return metrics

    def pseudonymize_metrics(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Prepare `metrics` for a file. With DICOM input, names become pseudonyms and `notes` omit their examples."""
        renamed_images, sources = self._pseudonymized_images
        if not sources:
            return metrics
        metrics = metrics | {"notes": self.dataset.diagnostics.copy_without_examples().format_lines()}
        if "trained_on" in metrics:
            pseudonyms = {
                image.name: renamed.name for image, renamed in zip(self.images, renamed_images, strict=True)
            }
            metrics["trained_on"] = [pseudonyms.get(name, name) for name in metrics["trained_on"]]
        return metrics

    @cached_property
    def _pseudonymized_images(self) -> tuple[list[ImageRecord], dict[str, Path]]:
        return pseudonymize_images(self.images)

    def _get_patient_indices(self) -> NDArray | None:
        try:
            return self.group_indices if self.has_patient_groups else None
        except UserError as error:
            if self.options.bootstrap_sample_count:
                raise
            logger.warning(f"skipping the per-patient metrics: {error}")
            return None

    def _write_report(
        self, output_directory: Path, metrics: dict[str, Any], preprocess: PreprocessConfig | None
    ) -> None:
        from mmtiny.evaluation.report import write_report

        images, sources = self._pseudonymized_images
        if sources:
            write_sources(output_directory / SOURCES_FILE, sources)
        metrics = self.pseudonymize_metrics(metrics)
        write_json(output_directory / METRICS_FILE, metrics)
        report_path = output_directory / REPORT_FILE
        write_report(
            report_path,
            metrics,
            self.matches,
            images,
            self.detections,
            preprocess,
            self.options.allow_burned_in_text,
        )
        logger.info(f"Wrote the report to {report_path}")
