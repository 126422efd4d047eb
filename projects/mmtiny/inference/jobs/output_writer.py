"""Writing the result files of a prediction job."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmtiny.data.formats.coco import write_coco
from mmtiny.data.formats.csv import write_detections_csv
from mmtiny.data.formats.dota import write_dota_submission
from mmtiny.data.formats.geojson import build_features, write_geojson
from mmtiny.data.formats.scores import MAX_LOSSLESS_SCORE_THRESHOLD
from mmtiny.data.layout.naming import PREDICTIONS_FILE, infer_split_from_path
from mmtiny.errors import UserError
from mmtiny.inference.jobs.dicom_report import FINDINGS_FORMAT_NAME, FINDINGS_VERSION
from mmtiny.inference.jobs.map_merging import MapLayer, merge_map_layers
from mmtiny.inference.jobs.output_formats import DOTA_SUBMISSION
from mmtiny.inference.jobs.output_layout import (
    CSV_FILE,
    FINDINGS_FILE,
    GEOJSON_FILE,
    INTERRUPTED_DIRECTORY,
    select_per_image_writers,
)
from mmtiny.io.privacy import rename_image
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.diagnostics import DiagnosticCode, Diagnostics
from mmtiny.utils.files import write_json
from mmtiny.utils.logging import logger


@dataclass
class FileResult:
    """The result of one input file or camera.

    Attributes:
        output_name: `name` as written to output files: its pseudonym, if it has one.
        images: The image or its frames, with detections as `objects`.
        stems: The stem of each image's visualization and annotation files.
        layers: For a georeferenced file, the map layer of each image.
        report: For DICOM, the result of `build_dicom_report`.
        failure: The error message, if the file or some of its frames were skipped.
    """

    name: str
    output_name: str
    images: list[ImageRecord] = field(default_factory=list)
    stems: list[str] = field(default_factory=list)
    layers: list[MapLayer] = field(default_factory=list)
    report: dict[str, Any] | None = None
    failure: str | None = None
    warnings: list[DiagnosticCode] = field(default_factory=list)

    def get_output_images(self) -> list[ImageRecord]:
        if self.output_name == self.name:
            return self.images
        return [rename_image(image, self.output_name) for image in self.images]


def write_job_outputs(
    output_directory: Path,
    results: Sequence[FileResult],
    classes: Sequence[str],
    score_threshold: float,
    formats: Sequence[str],
    is_interrupted: bool,
) -> None:
    """Write the results and log a summary."""
    images = [image for result in results for image in result.images]
    if not images:
        if (output_directory / PREDICTIONS_FILE).exists():
            logger.warning(
                f"no image gave a result, so the files in {output_directory} are from an earlier job."
            )
        return
    # Partial results must neither be mistaken for complete ones nor replace them.
    directory = output_directory / INTERRUPTED_DIRECTORY if is_interrupted else output_directory
    diagnostics = Diagnostics()
    _write_formats(directory, results, classes, score_threshold, formats, diagnostics)
    _report_file_warnings(results, formats, diagnostics)
    for line in diagnostics.format_lines():
        logger.info(line)
    detection_count = sum(len(image.objects) for image in images)
    logger.info(
        f"{detection_count} detections that score {score_threshold:g} or more in {len(images)} images, "
        f"written to {directory}"
    )


def raise_failures(results: Sequence[FileResult]) -> None:
    if failures := [result.failure for result in results if result.failure]:
        raise UserError("\n".join([f"{len(failures)} file(s) were skipped, wholly or in part:", *failures]))


def _write_formats(
    directory: Path,
    results: Sequence[FileResult],
    classes: Sequence[str],
    score_threshold: float,
    formats: Sequence[str],
    diagnostics: Diagnostics,
) -> None:
    """Write COCO JSON, GeoJSON and DICOM findings where an input has them, and the requested `formats`."""
    images = [image for result in results for image in result.get_output_images()]
    stems = [stem for result in results for stem in result.stems]
    # File names often repeat across splits, so `mmtiny score` needs the split of these images.
    splits = {infer_split_from_path(parts) for parts in {image.file.parts[-3:-1] for image in images}}
    info: dict[str, Any] = {
        "score_threshold": score_threshold,
        "split": splits.pop() if len(splits) == 1 else None,
    }
    is_oriented = images[0].objects.outlines is not None
    if is_oriented:
        info["oriented"] = True
    write_coco(directory / PREDICTIONS_FILE, images, classes, info)
    if layers := [layer for result in results for layer in result.layers]:
        _write_map(directory / GEOJSON_FILE, layers, classes)
    if reports := [result.report for result in results if result.report]:
        findings = {"format": FINDINGS_FORMAT_NAME, "version": FINDINGS_VERSION, "runs": reports}
        write_json(directory / FINDINGS_FILE, findings, indent=1)
    if "csv" in formats:
        write_detections_csv(directory / CSV_FILE, images, classes, is_oriented)
    if DOTA_SUBMISSION in formats:
        write_dota_submission(
            directory / DOTA_SUBMISSION, zip(stems, images, strict=True), classes, is_oriented
        )
        if score_threshold > MAX_LOSSLESS_SCORE_THRESHOLD:
            diagnostics.add(DiagnosticCode.THRESHOLDED_SUBMISSION)
    for name, writer_class in select_per_image_writers(formats).items():
        writer_class(directory / name, classes, diagnostics).write_predictions(
            zip(stems, images, strict=True)
        )


def _report_file_warnings(
    results: Sequence[FileResult], formats: Sequence[str], diagnostics: Diagnostics
) -> None:
    expects_georeference = "geojson" in formats or any(result.layers for result in results)
    for result in results:
        for code in result.warnings:
            diagnostics.add(code, result.output_name)
        if expects_georeference and result.images and not result.layers:
            diagnostics.add(DiagnosticCode.NO_GEOREFERENCE, result.output_name)


def _write_map(path: Path, layers: Sequence[MapLayer], classes: Sequence[str]) -> None:
    features = [
        feature
        for layer in merge_map_layers(layers)
        for feature in build_features(layer.image, layer.quads, layer.georeference, classes)
    ]
    write_geojson(path, features)
    if duplicate_count := sum(len(layer.quads) for layer in layers) - len(features):
        logger.info(
            f"{len(features)} objects in {path}, after merging {duplicate_count} duplicates between rasters"
        )
