"""The output paths of a command that renders one image per input, known before any is rendered."""

from collections.abc import Sequence
from pathlib import Path

from mmtiny.io.input_paths import make_unique_stems
from mmtiny.io.privacy import (
    SOURCES_FILE,
    has_burned_in_text,
    pseudonymize_images,
    write_sources,
)
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.diagnostics import DiagnosticCode, Diagnostics


class VisualizationPlan:
    """Assigns each image an output path in `directory`, with pseudonyms for DICOM files.

    Attributes:
        paths: The output path by index into `images`. Images flagged with burned-in text have none.
        sources: The source path of each pseudonym.
        sources_path: The CSV file to which `sources` is written.
        diagnostics: The omitted images.
    """

    def __init__(self, images: Sequence[ImageRecord], directory: Path, allow_burned_in_text: bool) -> None:
        pseudonymized_images, self.sources = pseudonymize_images(images)
        self.sources_path = directory / SOURCES_FILE
        self.diagnostics = Diagnostics()
        flagged_paths: set[Path] = set()
        if not allow_burned_in_text:
            flagged_paths.update(filter(has_burned_in_text, self.sources.values()))
        for path in sorted(flagged_paths):
            self.diagnostics.add(DiagnosticCode.BURNED_IN_TEXT_OMITTED, path.name)
        stems = make_unique_stems(image.name for image in pseudonymized_images)
        self.paths = {
            index: directory / f"{stem}.jpg"
            for index, stem in enumerate(stems)
            if images[index].path not in flagged_paths
        }

    def list_files(self) -> list[Path]:
        files = list(self.paths.values())
        if self.sources:
            files.append(self.sources_path)
        return files

    def write_sources_file(self) -> None:
        if self.sources:
            write_sources(self.sources_path, self.sources)
