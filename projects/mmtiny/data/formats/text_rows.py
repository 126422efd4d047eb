"""Parsing text files with one object per line, including those edited by hand or in a spreadsheet."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from mmtiny.errors import UserError
from mmtiny.utils.diagnostics import DiagnosticCode, Diagnostics
from mmtiny.utils.files import MAX_IMAGE_ANNOTATION_BYTES, read_text

HEAD_BYTES = 1 << 16
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
PUNCTUATION = re.compile(r"[,;|\"#]")
CLASS_FILES = (
    "classes.txt",
    "classes.names",
    "labels.txt",
    "obj.names",
    "_darknet.labels",
    "predefined_classes.txt",
    "*.names",
)
CLASS_LIST_HEADERS = ("name", "names", "class", "classes", "class_name", "label", "labels")
DOTA_HEADER_PREFIXES = ("imagesource", "gsd", "acquisition")
X_COLUMN_NAME = re.compile(r"(?i)[<(]?(c?x|x_?[c1]|x_?cent(er|re)|cent(er|re)_?x)[>)]?")


def read_head(path: Path, with_tail: bool = False) -> bytes:
    """The first `HEAD_BYTES` of a file, and with `with_tail` also the last. Empty if it is not a regular file."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
        if not with_tail:
            return head
        file.seek(max(path.stat().st_size - HEAD_BYTES, len(head)))
        return head + file.read()


def split_fields(line: str) -> list[str]:
    """Split at whitespace, commas, semicolons or `|`, after removing a `#` comment."""
    if not PUNCTUATION.search(line):
        return line.split()
    line = re.sub(r"(^|\s)#.*", "", line)
    if '"' in line:
        line = re.sub(r'"([-+]?\d+),(\d+)"', r"\1.\2", line).replace('"', "")
    # A comma between digits is a decimal point if another character separates the first fields.
    if re.match(r"\s*[^\s,;|]+(,\d+)?[\s;|]+[^\s,;|]+(,\d+)?[\s;|]", line):
        line = re.sub(r"(?<=\d),(?=\d)", ".", line)
    return re.sub(r"[,;|]", " ", line).split()


def is_header(fields: Sequence[str]) -> bool:
    """Whether a line is a title or column names: it has too few numbers to be a malformed row."""
    return not NUMBER.fullmatch(fields[0]) and sum(bool(NUMBER.fullmatch(field)) for field in fields) < 4


def parse_first_row(head: bytes) -> list[str]:
    """The fields of the first data row in `head`, or an empty list."""
    rows = (split_fields(line) for line in head.decode("utf-8-sig", "replace").splitlines())
    return next((fields for fields in rows if fields and not is_header(fields)), [])


def read_rows(
    path: Path, diagnostics: Diagnostics, max_bytes: int = MAX_IMAGE_ANNOTATION_BYTES
) -> Iterator[tuple[int, list[str]]]:
    """Yield line numbers and fields. Skips empty lines, comments, and headers above the first row."""
    has_rows = False
    unparsed_line_number = None
    for line_number, line in enumerate(read_text(path, max_bytes).split("\n"), 1):
        if not (fields := split_fields(line)):
            continue
        if has_rows or not is_header(fields):
            has_rows = True
            yield line_number, fields
        elif not fields[0].lower().startswith(DOTA_HEADER_PREFIXES):
            diagnostics.add(DiagnosticCode.HEADER_LINE, f"{path.name}:{line_number}")
            unparsed_line_number = None if any(map(X_COLUMN_NAME.fullmatch, fields)) else line_number
    if unparsed_line_number and not has_rows:
        problem = "this is not a row of coordinates, and the file has none"
        remedy = "Correct the line, or empty the file if there are no objects"
        raise build_row_error(path, unparsed_line_number, problem, remedy)


def parse_numbers(fields: Sequence[str], path: Path, line_number: int) -> list[float]:
    """Raises UserError, with the file and line, unless all `fields` are finite numbers."""
    try:
        values = list(map(float, fields))
        if math.isfinite(sum(values)):
            return values
    except ValueError:
        pass
    invalid_field = next((field for field in fields if not NUMBER.fullmatch(field)), max(fields, key=len))
    raise build_row_error(path, line_number, f"'{invalid_field[:40]}' is not a finite number")


def build_row_error(
    path: Path, line_number: int, problem: str, remedy: str = "Correct or remove that line"
) -> UserError:
    return UserError(f"{path}, line {line_number}: {problem}. {remedy}.")


class _ClassEntry(NamedTuple):
    """A non-empty line of a class list. `position` counts empty lines, but not comments."""

    position: int
    line_number: int
    text: str


def read_class_names(path: Path, strict: bool = True) -> list[str]:
    """Read one name per line, optionally after its index from 0.

    With `strict`, the position of a name is its class id, so a line that could shift the ids is an error.
    """
    lines = (line.strip() for line in read_text(path, MAX_IMAGE_ANNOTATION_BYTES).split("\n"))
    numbered_lines = [(number, line) for number, line in enumerate(lines, 1) if not line.startswith("# ")]
    entries = [
        _ClassEntry(position, number, line) for position, (number, line) in enumerate(numbered_lines) if line
    ]
    if len(entries) > 1 and entries[0].text.endswith(":"):
        del entries[0]
    names = [entry.text for entry in entries]
    if len(names) < 2:
        return names
    matches = [re.fullmatch(rf"{index}[\s:,;=]+(\S.*)", name) for index, name in enumerate(names)]
    if all(matches):
        return [match[1] for match in matches if match]
    has_header = names[0].lower() in CLASS_LIST_HEADERS
    if not strict:
        return names[1:] if has_header else names
    if has_header:
        problem = f"'{names[0]}' could be a header or the name of class 0"
        remedy = "Remove a header, or number the lines as '0 name', '1 name'"
        raise build_row_error(path, entries[0].line_number, problem, remedy)
    gaps = [second.position - first.position for first, second in pairwise(entries)]
    is_double_spaced = len(gaps) > 1 and set(gaps) == {2}
    if max(gaps) > 1 and not is_double_spaced:
        line_number = entries[gaps.index(max(gaps))].line_number + 1
        problem = "an empty line could be a class without a name"
        raise build_row_error(path, line_number, problem, "Remove it, or name the class")
    return names
