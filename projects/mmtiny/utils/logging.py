"""The `mmtiny` logger and progress bars. Both write to standard error, on rank 0 only."""

import logging
import sys
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Self

from mmtiny.utils.distributed import is_main_process

if TYPE_CHECKING:
    import rich.progress

LOG_INTERVAL_SECONDS = 30


def replace_unprintable(text: str, replacement: str = " ") -> str:
    """Replace control characters, which could break a layout or act as terminal escape sequences."""
    return "".join(character if character.isprintable() else replacement for character in text)


class StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because a live progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        if not is_main_process():
            return
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        sys.stderr.write(f"{prefix}{self.format(record)}\n")
        sys.stderr.flush()


# Progress is visible from Python by default. Without propagation, a configured root logger does not repeat it.
stderr_handler = StderrHandler()
logger = logging.getLogger("mmtiny")
logger.addHandler(stderr_handler)
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False


def _create_progress_bar() -> rich.progress.Progress:
    import rich.console
    import rich.progress

    return rich.progress.Progress(
        rich.progress.BarColumn(20),
        rich.progress.TextColumn("{task.description}", markup=False),
        console=rich.console.Console(stderr=True),
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
    )


class Progress:
    """Shows a progress bar on a terminal, and otherwise logs a line every `LOG_INTERVAL_SECONDS`.

    Both are hidden if the logger's level is above INFO.
    """

    def __init__(self, title: str) -> None:
        self.title = title
        self.start_time = time.monotonic()
        self.last_log_time = self.start_time
        is_visible = is_main_process() and logger.isEnabledFor(logging.INFO)
        self.bar = _create_progress_bar() if is_visible and sys.stderr.isatty() else None

    def __enter__(self) -> Self:
        if self.bar:
            self.task_id = self.bar.add_task(self.title, total=1)
            self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar:
            self.bar.stop()

    def update(self, fraction: float, detail: str = "", remaining_seconds: float | None = None) -> None:
        """Report the completed `fraction`, from 0 to 1. By default, `remaining_seconds` is extrapolated from it."""
        now = time.monotonic()
        if remaining_seconds is None:
            remaining_seconds = (now - self.start_time) * (1 - fraction) / max(fraction, 1e-9)
        remaining_time = timedelta(seconds=round(max(remaining_seconds, 0)))
        text = f"{self.title} {fraction:4.0%}  {remaining_time} left  {detail}"
        if self.bar:
            self.bar.update(self.task_id, completed=fraction, description=text)
        elif now - self.last_log_time >= LOG_INTERVAL_SECONDS:
            self.last_log_time = now
            logger.info(text.rstrip())
