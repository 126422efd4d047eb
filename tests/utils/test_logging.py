import logging
import sys

import pytest

from mmtiny.utils import logging as logging_utils
from mmtiny.utils.logging import Progress, logger


@pytest.fixture
def warning_level():
    previous_level = logger.level
    logger.setLevel(logging.WARNING)
    yield
    logger.setLevel(previous_level)


def test_info_and_warnings_go_to_stderr_by_default(capsys):
    logger.debug("hidden")
    logger.info("100% done")
    logger.warning("no GPU")
    assert capsys.readouterr() == ("", "100% done\nwarning: no GPU\n")


@pytest.mark.parametrize(
    ("is_torchrun", "rank", "expected"), [(True, "0", "text\n"), (True, "1", ""), (False, "1", "text\n")]
)
def test_only_the_main_process_logs(is_torchrun, rank, expected, capsys, monkeypatch):
    monkeypatch.setenv("RANK", rank)
    if is_torchrun:
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    logger.info("text")
    assert capsys.readouterr().err == expected


def test_progress_logs_lines_without_a_terminal(capsys, monkeypatch):
    with Progress("Training") as progress:
        progress.update(0.1)
        monkeypatch.setattr(logging_utils, "LOG_INTERVAL_SECONDS", 0)
        progress.update(0.5, "loss 1.0", remaining_seconds=90)
    assert capsys.readouterr().err == "Training  50%  0:01:30 left  loss 1.0\n"


@pytest.mark.usefixtures("warning_level")
def test_warning_level_hides_info_and_progress_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    logger.info("hidden")
    with Progress("Training") as progress:
        progress.update(0.5)
    assert progress.bar is None
    assert capsys.readouterr().err == ""
