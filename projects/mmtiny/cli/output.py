"""Printing results to standard output and errors to standard error."""

import io
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from mmtiny.cli.flags import format_message
from mmtiny.errors import OutputError
from mmtiny.utils.distributed import is_main_process
from mmtiny.utils.logging import replace_unprintable

# Wider than any table, so that rich neither wraps nor truncates a cell.
CONSOLE_WIDTH = 1_000_000


class ClosedPipeError(Exception):
    """The reader of standard output has exited, as in `mmtiny list | head`."""


def _discard_stream(stream: TextIO) -> None:
    """Redirect `stream` to the null device. Otherwise the flush at interpreter exit fails, with status 120."""
    with suppress(io.UnsupportedOperation):  # An in-memory stream has no file descriptor.
        descriptor = stream.fileno()
        null_descriptor = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null_descriptor, descriptor)
        os.close(null_descriptor)


@contextmanager
def _wrap_stdout_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        _discard_stream(sys.stdout)
        if isinstance(error, BrokenPipeError):
            raise ClosedPipeError from error
        raise OutputError(f"Cannot write standard output: {error.strerror}.") from error


def flush_stdout() -> None:
    with _wrap_stdout_errors():
        print(end="", flush=True)


def print_lines(*lines: str) -> None:
    """Print `lines` to standard output. Raises ClosedPipeError or OutputError if that fails."""
    with _wrap_stdout_errors():
        print(*lines, sep="\n")


def print_error(message: str) -> None:
    try:
        print(f"error: {message}", file=sys.stderr, flush=True)
    except OSError:
        _discard_stream(sys.stderr)


def print_json(result: dict[str, Any]) -> None:
    print_lines(json.dumps(result, indent=1, allow_nan=False))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Print `rows` with the first column left-aligned and the others right-aligned. Cells are never markup."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=False, pad_edge=False)
    for index in range(len(rows[0])):
        table.add_column(justify="right" if index else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(replace_unprintable(str(cell), "?")) for cell in row))
    buffer = io.StringIO()
    console = Console(
        file=buffer,
        width=CONSOLE_WIDTH,
        color_system=None,
        force_terminal=False,
        force_jupyter=False,
        legacy_windows=False,
    )
    console.print(table)
    print_lines(*buffer.getvalue().splitlines())


def print_metrics(metrics: dict[str, Any], as_json: bool = False, froc: bool = False) -> None:
    """Print the result of `train`, `test` or `score` on rank 0. `froc` adds the FROC table."""
    from mmtiny.evaluation import tables

    if not is_main_process():
        return
    if as_json:
        print_json(metrics)
        return
    print_lines(tables.format_heading(metrics))
    print_table(tables.build_class_table(metrics))
    print_lines("")
    print_table(tables.build_size_table(metrics))
    if froc:
        print_lines("")
        print_table(tables.build_froc_table(metrics))
    print_lines(*map(format_message, tables.build_summary_lines(metrics)))
