"""De-identification of outputs: pseudonyms for file names, and the check for burned-in text."""

import csv
import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from io import StringIO
from pathlib import Path, PurePosixPath

from mmtiny.errors import UserError
from mmtiny.io.codecs.video import is_video
from mmtiny.io.image_reader import read_header, select_codec
from mmtiny.io.input_paths import escape_undecodable
from mmtiny.structures.image import ImageRecord
from mmtiny.utils.files import make_absolute_path, read_text, write_csv

SOURCES_FILE = "sources.csv"
SOURCES_HEADER = ["pseudonym", "source"]
PSEUDONYM_STEM = re.compile(r"anon-[0-9a-f]{12}(?:~\d+)?")
HASHED_BYTE_COUNT = 2**16


def is_dicom_file(path: Path) -> bool:
    return not is_video(path) and select_codec(path) == "dicom"


def has_burned_in_text(path: Path) -> bool:
    """Whether `path` is a DICOM file with BurnedInAnnotation=YES, whose pixels are only written on request."""
    return is_dicom_file(path) and read_header(path).burned_in_text


def compute_pseudonym_stem(path: Path) -> str:
    """Hash the file's size and both ends, which in DICOM include the instance UID and pixel data.

    The result is the same in every command and after a rename. Unlike a hash of a patient ID, it cannot be
    reversed by enumeration.
    """
    hasher = hashlib.sha256()
    try:
        with path.open("rb") as file:
            hasher.update(file.read(HASHED_BYTE_COUNT))
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - HASHED_BYTE_COUNT, 0))
            hasher.update(file.read(HASHED_BYTE_COUNT) + str(size).encode())
    except OSError:
        pass  # The image reader reports an unreadable file.
    return f"anon-{hasher.hexdigest()[:12]}"


def _assign_stems(files: Mapping[str, Path]) -> dict[str, str]:
    """Map each name to a unique pseudonym stem. Copies of one file get `~2`, `~3` and so on."""
    counts: Counter[str] = Counter()
    stems = {}
    for name, path in files.items():
        stem = compute_pseudonym_stem(path)
        counts[stem] += 1
        stems[name] = stem if counts[stem] == 1 else f"{stem}~{counts[stem]}"
    return stems


def _get_root_name(name: str) -> str:
    """The first directory of a relative path, or else its stem."""
    directory, separator, _ = name.partition("/")
    return directory if separator else PurePosixPath(name).stem


def assign_pseudonyms(files: Mapping[str, Path]) -> dict[str, str]:
    """Map each relative name in `files` that may identify a patient to a file name like `anon-0123456789ab.dcm`.

    These are the DICOM files, and other files that share their first directory or their stem with one.
    """
    dicom_names = {name for name, path in files.items() if is_dicom_file(path)}
    if not dicom_names:
        return {}
    root_names = set(map(_get_root_name, dicom_names))
    stems = _assign_stems({name: path for name, path in files.items() if _get_root_name(name) in root_names})
    return {
        name: stem + (".dcm" if name in dicom_names else files[name].suffix) for name, stem in stems.items()
    }


def rename_image(image: ImageRecord, file_name: str) -> ImageRecord:
    """A shallow copy of `image` with another `file_name` and the same frame."""
    return replace(image, name=file_name + image.name.removeprefix(image.file_name))


def _get_paths_by_name(images: Iterable[ImageRecord]) -> dict[str, Path]:
    return {image.file_name: image.path for image in images if image.path}


def pseudonymize_images(images: Sequence[ImageRecord]) -> tuple[list[ImageRecord], dict[str, Path]]:
    """Return `images` under their output names, and the source path of each pseudonym for `write_sources`."""
    files = _get_paths_by_name(images)
    pseudonyms = assign_pseudonyms(files)
    renamed = [
        rename_image(image, pseudonyms[image.file_name]) if image.file_name in pseudonyms else image
        for image in images
    ]
    return renamed, {pseudonym: files[name] for name, pseudonym in pseudonyms.items()}


def write_sources(path: Path, sources: Mapping[str, Path]) -> None:
    """Write the key file, the only output that links a pseudonym to its source path."""
    rows = (
        [pseudonym, escape_undecodable(str(make_absolute_path(source)))]
        for pseudonym, source in sources.items()
    )
    write_csv(path, [SOURCES_HEADER, *rows])


def read_sources(path: Path) -> dict[str, str]:
    """Map each pseudonym stem in a key file to its source path. A missing or unrelated file maps nothing."""
    if not path.is_file():
        return {}
    try:
        rows = list(csv.reader(StringIO(read_text(path))))
    except csv.Error as error:
        raise UserError(f"{path} is not valid CSV: {error}. Restore or remove the file.") from None
    if rows[:1] != [SOURCES_HEADER]:
        return {}
    return {PurePosixPath(row[0]).stem: row[1] for row in rows[1:] if len(row) > 1}


class PseudonymResolver:
    """Translates the pseudonyms in an output of `predict` back to the names of `images`.

    Files are matched by content, so the key file is only needed for those that are absent or were modified.

    Args:
        output_path: The predictions file or directory. The key file is in it or next to it.
    """

    def __init__(self, images: Sequence[ImageRecord], output_path: Path) -> None:
        self.images = images
        self.output_path = output_path
        self._file_names: dict[str, str] | None = None

    def resolve_name(self, name: str) -> str:
        """Replace the pseudonym in `name`, and return any other name unchanged.

        `anon-0123456789ab.dcm#7` and the label stem `anon-0123456789ab_7` both give `study/run.dcm#7`.
        """
        if not (match := PSEUDONYM_STEM.match(name)):
            return name
        if self._file_names is None:
            self._file_names = read_sources(self.output_path.parent / SOURCES_FILE)
            self._file_names |= read_sources(self.output_path / SOURCES_FILE)
            stems = _assign_stems(_get_paths_by_name(self.images))
            self._file_names |= {stem: file_name for file_name, stem in stems.items()}
        if match[0] not in self._file_names:
            return name
        frame = re.search(r"[#_](\d+)$", name[match.end() :])
        return self._file_names[match[0]] + (f"#{frame[1]}" if frame else "")
