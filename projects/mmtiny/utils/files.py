"""Reading text and JSON with size limits, atomic writes, and directory traversal."""

import csv
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import msgspec

from mmtiny.errors import UserError
from mmtiny.utils.outputs import stage_output

# Spreadsheet applications evaluate a cell that starts with one of these.
FORMULA_PREFIXES = ("=", "+", "-", "@", "＝", "＋", "－", "＠")

MAX_DATASET_FILE_BYTES = 2 * 2**30
MAX_IMAGE_ANNOTATION_BYTES = 64 * 2**20


def make_absolute_path(path: str | Path) -> Path:
    """Expand `~` and make `path` absolute. Symbolic links are not resolved, as annotations are matched by name."""
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100


def validate_file_size(path: Path, max_bytes: int) -> None:
    """Raise UserError if `path` is missing or larger than `max_bytes`."""
    try:
        byte_count = path.stat().st_size
    except FileNotFoundError:
        raise UserError(f"{path}: no such file. Check the path.") from None
    if byte_count > max_bytes:
        raise UserError(
            f"{path} has {byte_count >> 20} MiB, over the limit of {max_bytes >> 20} MiB. "
            "Split it into smaller files."
        )


def read_text(path: Path, max_bytes: int = MAX_DATASET_FILE_BYTES) -> str:
    """Read UTF-8 text, with or without a byte order mark."""
    validate_file_size(path, max_bytes)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line_number}: this is not UTF-8 text. Save the file as UTF-8."
        ) from None


def read_json[T](path: Path, schema: type[T], max_bytes: int = MAX_DATASET_FILE_BYTES) -> T:
    """Decode a JSON file as `schema`, any type that msgspec supports. Numeric strings are coerced to numbers."""
    text = read_text(path, max_bytes)
    try:
        return msgspec.json.decode(text, type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{path}: {error}. Correct that entry.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        match = re.search(r"byte (\d+)", str(error))
        byte_offset = int(match[1]) if match else None
        line_number = text.encode().count(b"\n", 0, byte_offset) + 1
        raise UserError(
            f"{path}, line {line_number}: not valid JSON: {error}. Fix it or export it again."
        ) from None


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` once it is complete and flushed to disk. See `stage_output`."""
    with stage_output(path, sync=True, keep_suffix=False) as staged_path, staged_path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, content: Any, indent: int = 0) -> None:
    """Write `content` atomically. An `indent` of 0 gives compact JSON."""
    encoded = msgspec.json.encode(content)
    with open_atomic(path) as file:
        file.write(msgspec.json.format(encoded, indent=indent) if indent else encoded)


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write `rows` atomically, as UTF-8 with the byte order mark that spreadsheets need. Strings are quoted."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_escape_formula, row) for row in rows)
    with open_atomic(path) as file:
        file.write(buffer.getvalue().encode("utf-8-sig"))


def _escape_formula(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(FORMULA_PREFIXES)
    return f"'{cell}" if is_formula else cell


def walk_directory(
    root: Path, on_error: Callable[[OSError], object] | None = None
) -> Iterator[tuple[Path, list[str]]]:
    """Yield `root` and each directory under it with its file names, in sorted order.

    Hidden entries are skipped. Symbolic links are followed unless they form a cycle.
    """
    ancestors_by_directory: dict[str, tuple[str, ...]] = {}
    for directory, subdirectories, file_names in os.walk(root, onerror=on_error, followlinks=True):
        ancestors = ancestors_by_directory.pop(directory, ())
        real_path = os.path.realpath(directory)
        if real_path in ancestors:
            subdirectories.clear()
            continue
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith((".", "__MACOSX")))
        for name in subdirectories:
            ancestors_by_directory[os.path.join(directory, name)] = (*ancestors, real_path)  # noqa: PTH118
        yield Path(directory), sorted(name for name in file_names if not name.startswith("."))
