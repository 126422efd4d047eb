"""The work directory of a training run: its files, its record and its lock."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import msgspec

from mmtiny.config.migrations import migrate_overrides
from mmtiny.errors import UserError
from mmtiny.utils.files import read_json, write_json
from mmtiny.utils.manifest import ManifestCache
from mmtiny.utils.outputs import OutputJob, adopt_outputs

DEFAULT_PARENT_DIRECTORY = Path("work_dirs")


class RunRecord(msgspec.Struct, kw_only=True):
    """The content of run.json: the arguments and paths that a checkpoint omits.

    Attributes:
        overrides: Config overrides by dotted key.
        dataset: The `DataOptions`, with an absolute `root`.
        default_split: The split whose metrics the run reports.
    """

    version: int = 1
    recipe: str | None
    overrides: dict[str, Any]
    dataset: dict[str, Any]
    default_split: str


class WorkDirectory:
    """The paths of a training run's files, which need not exist."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.best_checkpoint = path / "best.pth"
        self.last_checkpoint = path / "last.pth"
        self.config_file = path / "config.py"
        self.record_file = path / "run.json"
        self.splits_file = path / "splits.json"
        self.history_file = path / "history.json"
        self.curves_file = path / "curves.png"
        self.metrics_file = path / "scores.json"

    @classmethod
    def find_default(cls, name: str, resume: bool) -> Self:
        """Return the first unused of `work_dirs/name`, `name-2` and so on or, with `resume`, the last used one."""
        last_used = None
        candidate = cls(DEFAULT_PARENT_DIRECTORY / name)
        suffixes = itertools.count(2)
        while candidate.record_file.exists() or candidate.has_weights():
            last_used = candidate
            candidate = cls(DEFAULT_PARENT_DIRECTORY / f"{name}-{next(suffixes)}")
        return last_used if resume and last_used else candidate

    def has_weights(self) -> bool:
        return self.best_checkpoint.exists() or self.last_checkpoint.exists()

    def read_record(self) -> RunRecord | None:
        """Return the record with current option names, or None if there is no run.json."""
        if not self.record_file.is_file():
            return None
        record = read_json(self.record_file, RunRecord)
        record.overrides = migrate_overrides(record.overrides)
        return record

    def write_record(self, record: RunRecord) -> None:
        write_json(self.record_file, record, indent=1)

    @contextmanager
    def acquire_lock(self, resume: bool) -> Iterator[None]:
        """Lock the directory for one run. Raises UserError if it is locked, or has weights and `resume` is False."""
        from filelock import FileLock, Timeout  # Not installed in inference-only deployments.

        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another run is training in {self.path}. Choose another `work_dir`.") from None
        with lock:
            if self.has_weights() and not resume:
                resume_hint = "; it has no last.pth to resume."
                if self.last_checkpoint.exists():
                    resume_hint = ", or pass `resume=True` to resume it."
                raise UserError(f"{self.path} already holds a run. Choose another `work_dir`{resume_hint}")
            self.adopt_unrecorded_files()
            with OutputJob("train", self.path, self._list_replaceable_files()):
                yield

    def adopt_unrecorded_files(self) -> None:
        """Record the files of a run from a release that wrote no manifest, so that it can be resumed."""
        if ManifestCache().get_versions(self.record_file):
            return
        with suppress(UserError):  # Another program's run.json.
            if self.read_record():
                adopt_outputs(self._list_replaceable_files())

    def _list_replaceable_files(self) -> list[Path]:
        """A resumed run keeps an edited config.py. run.json is last: its entry marks adoption as complete."""
        config_files = [] if self.has_weights() else [self.config_file]
        return [
            *config_files,
            self.best_checkpoint,
            self.last_checkpoint,
            self.splits_file,
            self.history_file,
            self.curves_file,
            self.metrics_file,
            self.record_file,
        ]
