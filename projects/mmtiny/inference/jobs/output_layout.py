"""The paths that `predict` writes in its output directory."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from mmtiny.data.formats import get_per_image_writers
from mmtiny.data.formats.base_writer import PerImageWriter
from mmtiny.data.layout.naming import PREDICTIONS_FILE, VISUALIZATION_DIRECTORY
from mmtiny.errors import UserError
from mmtiny.inference.jobs.output_formats import DOTA_SUBMISSION, JOB_LEVEL_FORMATS
from mmtiny.io.input_paths import find_images, make_unique_stems
from mmtiny.utils.files import make_absolute_path, read_json
from mmtiny.utils.manifest import ManifestCache

GEOJSON_FILE = "predictions.geojson"
CSV_FILE = "predictions.csv"
FINDINGS_FILE = "findings.json"
INTERRUPTED_DIRECTORY = "interrupted"
CONTACT_SHEETS_DIRECTORY = "contact_sheets"
FRAME_SUFFIX = re.compile(r"_+\d+$")
# The annotation files of a job are written within this time of its predictions.json.
MAX_WRITE_DELAY_SECONDS = 60


def select_per_image_writers(formats: Sequence[str]) -> dict[str, type[PerImageWriter]]:
    """The writer classes of the `formats` that have one file per image, including registered ones."""
    names = [name for name in formats if name not in JOB_LEVEL_FORMATS]
    return {name: writer for name, writer in get_per_image_writers(names).items() if name in names}


def list_output_formats() -> list[str]:
    return [*JOB_LEVEL_FORMATS, *get_per_image_writers()]


def validate_output_formats(formats: Sequence[str]) -> None:
    if unknown := sorted({*formats} - {*JOB_LEVEL_FORMATS, *select_per_image_writers(formats)}):
        raise UserError(f"`formats` has '{unknown[0]}'. Choose from {', '.join(list_output_formats())}.")


def make_output_stems(names: Iterable[str]) -> list[str]:
    """A unique file stem for each input name. "classes" is reserved for classes.txt."""
    return make_unique_stems(["classes", *names])[1:]


def find_existing_outputs(
    directory: Path, stems: Collection[str], formats: Sequence[str], has_visualizations: bool
) -> list[Path]:
    """Existing files in `directory` that a job could replace, given the output `stems` of its inputs."""
    names = [PREDICTIONS_FILE, GEOJSON_FILE, FINDINGS_FILE]
    if "csv" in formats:
        names.append(CSV_FILE)
    paths = [directory / name for name in names]
    suffixes = {name: writer.get_suffix() for name, writer in select_per_image_writers(formats).items()}
    paths += [directory / name / "classes.txt" for name in suffixes]
    if has_visualizations:
        paths += _list_image_outputs(directory / VISUALIZATION_DIRECTORY, stems, (".jpg", ".mp4"))
        paths += _list_image_outputs(directory / CONTACT_SHEETS_DIRECTORY, stems, (".jpg",))
    for name, suffix in suffixes.items():
        paths += _list_image_outputs(directory / name, stems, (suffix,))
    if DOTA_SUBMISSION in formats:
        paths += (directory / DOTA_SUBMISSION).glob("Task[12]_*.txt")
    return [path for path in paths if path.is_file()]


def _list_image_outputs(directory: Path, stems: Collection[str], suffixes: Collection[str]) -> Iterator[Path]:
    for path in directory.glob("*"):
        if path.suffix in suffixes and (path.stem in stems or FRAME_SUFFIX.sub("", path.stem) in stems):
            yield path


class _PredictionInfo(msgspec.Struct):
    score_threshold: float
    split: str | None


class _ImageEntry(msgspec.Struct):
    file_name: str


class _PredictionsFile(msgspec.Struct):
    info: _PredictionInfo
    images: list[_ImageEntry]


def find_unrecorded_job(directory: Path) -> tuple[set[str], list[Path]]:
    """The input names and output files of a job by a release that wrote no manifest; empty if there is none."""
    path = directory / PREDICTIONS_FILE
    if not path.is_file() or ManifestCache().get_versions(path):
        return set(), []
    try:
        names = dict.fromkeys(image.file_name for image in read_json(path, _PredictionsFile).images)
    except UserError:
        return set(), []
    stems = set(make_output_stems(names))
    outputs = find_existing_outputs(directory, stems, list_output_formats(), has_visualizations=True)
    # A newer file was edited by the user. An older table or annotation file cannot be attributed to this job.
    written_at = path.stat().st_mtime
    delays = {output: output.stat().st_mtime - written_at for output in outputs}
    return set(names), [
        output
        for output, delay in delays.items()
        if (delay <= 0 if output.suffix in (".jpg", ".mp4") else 0 <= delay < MAX_WRITE_DELAY_SECONDS)
    ]


def list_inputs(inputs: Sequence[Path], output_directory: Path) -> dict[str, Path]:
    """The files to predict on, by name, without the visualizations of earlier jobs."""
    files = find_images(inputs, set(find_unrecorded_job(make_absolute_path(output_directory))[1]))
    input_directories = {directory.resolve() for directory in {path.parent for path in files.values()}}
    for name in (VISUALIZATION_DIRECTORY, CONTACT_SHEETS_DIRECTORY):
        directory = (output_directory / name).resolve()
        if directory in input_directories:
            raise UserError(
                f"{directory} holds inputs, and visualizations would be written there. Choose another `out`."
            )
    return files
