"""The output files of `test`: `work_dir`, `out` and `show_dir` as in MMDetection, and `report`."""

import pickle
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from numpy.typing import NDArray
from PIL import Image

from mmtiny.data.formats.coco import write_coco
from mmtiny.errors import OutputError
from mmtiny.evaluation.dataset_inference import EvaluationResult
from mmtiny.evaluation.evaluator import METRICS_FILE, REPORT_FILE
from mmtiny.io.privacy import SOURCES_FILE, is_dicom_file, pseudonymize_images, write_sources
from mmtiny.io.sources import build_file_source
from mmtiny.ops.rotated_boxes import polygons_to_rboxes
from mmtiny.structures.image import ImageRecord
from mmtiny.structures.instances import Instances
from mmtiny.utils.files import open_atomic, write_json
from mmtiny.utils.logging import logger
from mmtiny.utils.outputs import OutputJob
from mmtiny.visualization.drawing import draw_source, save_image
from mmtiny.visualization.output_plan import VisualizationPlan

COMMAND = "test/score"


class EvaluationOutputs:
    """The constructor validates every requested output, so that a conflict is raised before inference."""

    def __init__(
        self,
        weights_file: Path,
        images: Sequence[ImageRecord],
        split: str,
        *,
        work_dir: Path | None,
        out: Path | None,
        show_dir: Path | None,
        report: Path | None,
        overwrite: bool,
        allow_burned_in_text: bool,
    ) -> None:
        self.predictions_file = out
        self.metrics_file = work_dir / f"{split}_scores.json" if work_dir else None
        self.visualization_plan = (
            VisualizationPlan(images, show_dir, allow_burned_in_text) if show_dir else None
        )
        self.jobs: dict[str, OutputJob] = {}
        inputs = list_input_files(images, weights_file)
        if self.metrics_file:
            self.jobs["work_dir"] = OutputJob.for_files(
                COMMAND, self.metrics_file, inputs=inputs, overwrite=overwrite
            )
        if out:
            files = [out, *_list_sources_files(images, out.parent)]
            self.jobs["out"] = OutputJob.for_files(
                COMMAND, *files, inputs=inputs, overwrite=overwrite, is_prediction=True
            )
        if report:
            self.jobs["report"] = create_report_job(report, images, inputs, overwrite)
        if show_dir and self.visualization_plan:
            image_directories = {image.file.parent for image in images}
            if show_dir.resolve() in {directory.resolve() for directory in image_directories}:
                raise OutputError(f"`show_dir` {show_dir} holds input images. Choose another directory.")
            self.jobs["show_dir"] = OutputJob(
                COMMAND,
                show_dir,
                self.visualization_plan.list_files(),
                inputs=inputs,
                overwrite=overwrite,
                is_prediction=True,
            )
        self._validate_distinct_paths()

    def _validate_distinct_paths(self) -> None:
        counts = Counter(job.cache.resolve_parent(path) for job in self.jobs.values() for path in job.files)
        for path, count in counts.items():
            if count > 1 and path.name != SOURCES_FILE:
                raise OutputError(f"{path} would be written by two options. Choose another `out`.")

    def open_report(self) -> AbstractContextManager[object]:
        return self.jobs.get("report") or nullcontext()

    def write_results(self, result: EvaluationResult) -> None:
        if self.metrics_file:
            with self.jobs["work_dir"]:
                write_json(self.metrics_file, result.evaluator.pseudonymize_metrics(result.metrics), indent=1)
        if self.predictions_file:
            with self.jobs["out"]:
                save_detections(result, self.predictions_file)
        if self.visualization_plan:
            with self.jobs["show_dir"]:
                self.visualization_plan.write_sources_file()
                for index, path in self.visualization_plan.paths.items():
                    save_image(_draw_detections(result, result.predicted_images[index]), path)
            for line in self.visualization_plan.diagnostics.format_lines():
                logger.info(line)


def save_detections(result: EvaluationResult, path: Path) -> None:
    """Write a pickle in MMDetection's format if `path` has that suffix, and otherwise COCO JSON."""
    images, sources = pseudonymize_images(result.predicted_images)
    if sources:
        write_sources(path.with_name(SOURCES_FILE), sources)
    if path.suffix.lower() not in (".pkl", ".pickle"):
        write_coco(path, images, result.predictor.classes, {"oriented": result.predictor.metadata.oriented})
        return

    import torch

    samples = [
        {
            "img_path": image.name if image.file_name in sources else str(image.path),
            "ori_shape": image.size_wh[::-1],
            "pred_instances": {
                "bboxes": torch.tensor(_get_bboxes(image.objects), dtype=torch.float32),
                "scores": torch.tensor(image.objects.scores, dtype=torch.float32),
                "labels": torch.tensor(image.objects.labels),
            },
        }
        for image in images
    ]
    with open_atomic(path) as file:
        pickle.dump(samples, file)


def _get_bboxes(instances: Instances) -> NDArray:
    """Return (N, 4) xyxy boxes, or (N, 5) rotated boxes for oriented instances."""
    return instances.boxes if instances.outlines is None else polygons_to_rboxes(instances.get_polygons())


def _draw_detections(result: EvaluationResult, image: ImageRecord) -> Image.Image:
    """Draw the detections that the reported precision and recall count."""
    threshold = result.metrics["score_threshold"] or 1
    source = build_file_source(image, result.predictor.preprocess)
    return draw_source(source, image.objects.filter_by_score(threshold), result.predictor.classes)


def show_detections(result: EvaluationResult, wait_seconds: float) -> None:
    from matplotlib import pyplot  # Deferred, because importing it selects a GUI backend.

    for image in result.predicted_images:
        pyplot.clf()
        pyplot.imshow(_draw_detections(result, image))
        pyplot.pause(wait_seconds)


def list_input_files(images: Sequence[ImageRecord], *paths: Path) -> list[Path]:
    """Return the distinct files of `images`, and `paths` with each directory expanded to its text files."""
    files = [file for path in paths for file in (path.rglob("*.txt") if path.is_dir() else [path])]
    return list({*files, *(image.path for image in images if image.path)})


def _list_sources_files(images: Sequence[ImageRecord], directory: Path) -> list[Path]:
    """Return the pseudonym table that an output in `directory` needs if `images` include DICOM files."""
    has_dicom = any(image.path and is_dicom_file(image.path) for image in images)
    return [directory / SOURCES_FILE] if has_dicom else []


def create_report_job(
    directory: Path, images: Sequence[ImageRecord], inputs: Sequence[Path], overwrite: bool
) -> OutputJob:
    files = [directory / REPORT_FILE, directory / METRICS_FILE, *_list_sources_files(images, directory)]
    return OutputJob.for_files(COMMAND, *files, inputs=inputs, overwrite=overwrite)
