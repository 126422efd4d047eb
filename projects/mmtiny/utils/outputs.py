"""Writing output files. Only an unmodified file that a manifest records is ever replaced or removed."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from mmtiny.errors import OutputError, UserError, format_truncated_list
from mmtiny.utils.hashing import hash_file, hash_json
from mmtiny.utils.manifest import (
    MANIFEST_NAME,
    Manifest,
    ManifestCache,
    ManifestEntry,
    append_entry,
    get_manifest_path,
    hash_name,
    is_regular_file,
)

# File systems allow 255 bytes, and a temporary name is longer than the final one.
MAX_STAGED_NAME_BYTES = 200
STAGING_NAME = ".mmtiny-staging"

# Not a ContextVar, because worker threads write too.
_active_jobs: list[OutputJob] = []


class OutputJob:
    """The outputs of one command in one directory. The constructor validates them and changes nothing.

    While the context is active, files written under `directory` by any thread are recorded as this job's.

    Args:
        command: A job replaces only files of the same command.
        files: The paths that the job will write, as far as they are known. Others are validated when written.
        inputs: Input files. Their paths, sizes and modification times identify the job.
        parameters: JSON-serializable values that also identify the job.
        overwrite: Replace the files of a job with other inputs instead of raising.
        exclusive: `directory` holds one job of `command`, so `overwrite` removes all earlier files on entry.
            If False, the job consists of `files` only.
        is_prediction: The files hold model predictions, and are not discovered as ground truth.
    """

    def __init__(
        self,
        command: str,
        directory: Path,
        files: Iterable[Path] = (),
        *,
        inputs: Iterable[Path] = (),
        parameters: object = None,
        overwrite: bool = False,
        exclusive: bool = True,
        is_prediction: bool = False,
    ) -> None:
        self.command = command
        self.directory = directory.absolute()
        self.resolved_directory = directory.resolve()
        self.overwrite = overwrite
        self.exclusive = exclusive
        self.is_prediction = is_prediction
        self.cache = ManifestCache()
        self.input_paths = {path.resolve() for path in inputs}
        self.job_id = hash_json([sorted(map(_get_signature, self.input_paths)), parameters])
        self.files = {path.absolute() for path in files}
        self.subdirectories: dict[Path, str | None] = {}
        self.manifest_path = get_manifest_path(self.resolved_directory)

        _validate_directory(directory)
        for path in sorted(self.files, key=str):
            self.validate_path(path)
        earlier_files = self._find_earlier_files() if exclusive else {}
        self.earlier_signatures = {path: _get_signature(path) for path in earlier_files}
        if overwrite:
            for path in earlier_files:
                self._validate_not_input(path)
        elif conflicts := [path for path, entry in earlier_files.items() if entry.job_id != self.job_id]:
            names = format_truncated_list(
                (path.relative_to(self.resolved_directory) for path in conflicts), 3
            )
            raise OutputError(
                f"{directory} holds the output of `{command}` for other inputs ({names}). "
                "Choose another directory, or pass `overwrite=True` to remove those files."
            )

    @classmethod
    def for_files(
        cls,
        command: str,
        *files: Path,
        inputs: Iterable[Path] = (),
        parameters: object = None,
        overwrite: bool = False,
        is_prediction: bool = False,
    ) -> Self:
        """A job that writes only `files`, which share a parent directory."""
        return cls(
            command,
            files[0].parent,
            files,
            inputs=inputs,
            parameters=parameters,
            overwrite=overwrite,
            exclusive=False,
            is_prediction=is_prediction,
        )

    def __enter__(self) -> Self:
        if self.overwrite:
            self.remove_earlier_files()
        _active_jobs.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _active_jobs.remove(self)

    def get_subdirectory(self, parent: Path) -> str | None:
        """The absolute `parent` as a POSIX path relative to `directory`, or None if it is outside."""
        if parent not in self.subdirectories:
            resolved = parent.resolve()
            if parent.is_relative_to(self.directory):
                relative = parent.relative_to(self.directory)
                if ".." not in relative.parts and resolved != self.resolved_directory / relative:
                    raise OutputError(
                        f"{parent} is a symbolic link. Remove it or choose another output directory."
                    )
            if resolved.is_relative_to(self.resolved_directory):
                _validate_directory(parent)
                self.subdirectories[parent] = resolved.relative_to(self.resolved_directory).as_posix()
            else:
                self.subdirectories[parent] = None
        return self.subdirectories[parent]

    def validate_path(self, path: Path) -> None:
        """Raise OutputError unless this job may write the absolute `path`."""
        if self.get_subdirectory(path.parent) is None:
            raise ValueError(f"{path} is outside the output directory {self.directory}.")
        if not os.path.lexists(path):
            return
        self._validate_not_input(self.cache.resolve_parent(path))
        entry = self.cache.find_entry(path) or _get_replaceable_entry(path)
        if entry.command not in (self.command, ""):
            raise OutputError(f"{path} is an output of `{entry.command}`. Choose another output path.")
        if entry.job_id not in (self.job_id, "") and not self.overwrite:
            raise OutputError(
                f"{path} is the output of `{self.command}` for other inputs. "
                "Choose another output path, or pass `overwrite=True` to replace it."
            )

    def validate_no_other_files(self) -> None:
        """Raise OutputError unless `directory` holds only files that this job replaces or removes."""
        visible_files = (
            directory / name
            for directory, _, names in self.resolved_directory.walk()
            for name in names
            if not name.startswith(".")
            and not directory.is_relative_to(self.resolved_directory / STAGING_NAME)
        )
        if path := next((path for path in visible_files if path not in self.earlier_signatures), None):
            raise OutputError(
                f"{self.directory} is not empty: {path.relative_to(self.resolved_directory)} is not an "
                f"unmodified output of `{self.command}`. Choose a new directory."
            )

    def remove_earlier_files(self, keep_manifest: bool = False) -> None:
        """Remove the files of earlier jobs that have been neither rewritten nor modified since validation."""
        manifest = Manifest(self.resolved_directory)
        removed = [
            path for path, signature in self.earlier_signatures.items() if _get_signature(path) == signature
        ]
        for path in removed:
            path.unlink(missing_ok=True)
        parents = {parent for path in removed for parent in path.relative_to(manifest.directory).parents[:-1]}
        for parent in sorted(parents, reverse=True):
            with suppress(OSError):  # It holds other files.
                (manifest.directory / parent).rmdir()
        if removed and not keep_manifest and not any(manifest.list_recorded_paths()):
            self.manifest_path.unlink(missing_ok=True)
        self.earlier_signatures = {}

    def record_file(self, path: Path, source: Path, sync: bool = False) -> None:
        """Record the content of `source` as this job's version of the absolute `path`."""
        subdirectory = self.get_subdirectory(path.parent)
        assert subdirectory is not None
        entry = ManifestEntry(
            subdirectory,
            hash_name(path.name),
            hash_file(source),
            self.command,
            self.job_id,
            self.is_prediction,
        )
        append_entry(self.manifest_path, entry, sync)
        self.cache.get_manifest(self.resolved_directory).add_entry(entry)

    def _find_earlier_files(self) -> dict[Path, ManifestEntry]:
        manifest = self.cache.get_manifest(self.resolved_directory)
        earlier_files = {}
        for path in manifest.list_recorded_paths():
            # This check avoids hashing the files of other commands, such as checkpoints.
            is_candidate = any(entry.command == self.command for entry in manifest.get_versions(path))
            if is_candidate and (entry := manifest.find_entry(path)) and entry.command == self.command:
                earlier_files[path] = entry
        return earlier_files

    def _validate_not_input(self, resolved_path: Path) -> None:
        if resolved_path in self.input_paths:
            raise OutputError(f"{resolved_path} is both an input and an output. Choose another output path.")


def _get_signature(path: Path) -> tuple[bytes, int, int]:
    try:
        status = path.stat()
    except OSError:  # A camera, or a missing file that the command reports itself.
        return os.fsencode(path), 0, 0
    return os.fsencode(path), status.st_size, status.st_mtime_ns


def _validate_directory(directory: Path) -> None:
    existing = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise OutputError(f"{existing} is not a directory. Choose another output path.")
    if not os.access(existing, os.W_OK):
        raise OutputError(f"Cannot write to {existing}: permission denied. Choose another output path.")


def _get_replaceable_entry(path: Path) -> ManifestEntry:
    """The manifest entry of the existing `path`. Raises OutputError if it must not be replaced."""
    cache = ManifestCache()
    if entry := cache.find_entry(path):
        return entry
    if path.is_symlink():
        reason = "is a symbolic link"
    elif path.is_dir():
        reason = "is a directory"
    elif cache.get_versions(path):
        reason = "was modified after mmtiny wrote it"
    else:
        reason = "exists and is not a recorded output of mmtiny"
    raise OutputError(f"{path} {reason}, so it is never replaced. Move it or choose another output path.")


def _find_job(path: Path) -> OutputJob | None:
    jobs = _active_jobs[::-1]
    planned = (job for job in jobs if path in job.files)
    enclosing = (job for job in jobs if job.exclusive and job.get_subdirectory(path.parent))
    return next(planned, None) or next(enclosing, None)


def _record_file(path: Path, source: Path, sync: bool) -> None:
    if job := _find_job(path):
        job.record_file(path, source, sync)
    else:
        entry = ManifestEntry(".", hash_name(path.name), hash_file(source))
        append_entry(get_manifest_path(path.parent), entry, sync)


def validate_output(path: Path) -> None:
    """Raise OutputError if writing `path` would replace a file that must be kept."""
    if job := _find_job(path.absolute()):
        job.validate_path(path.absolute())
    elif os.path.lexists(path):
        _get_replaceable_entry(path)


def is_unmodified_output(path: Path) -> bool:
    return ManifestCache().find_entry(path) is not None


def remove_output(path: Path) -> None:
    """Remove `path` if it exists. Raises OutputError unless it is an unmodified output."""
    if os.path.lexists(path):
        _get_replaceable_entry(path)
        path.unlink(missing_ok=True)


def adopt_outputs(paths: Iterable[Path]) -> None:
    """Record existing files that have no manifest entry: those of a release that wrote no manifest."""
    cache = ManifestCache()
    for path in paths:
        if is_regular_file(path) and not cache.get_versions(path):
            with wrap_write_errors(path):
                _record_file(path.absolute(), path, sync=False)


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError to an OutputError that names `path`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        # torch.save raises RuntimeError while it handles the OSError.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise OutputError(
            f"Cannot write {path}: {cause.strerror or cause}. Check free space, size limits and permissions."
        ) from error


@contextmanager
def stage_output(path: Path, sync: bool = False, keep_suffix: bool = True) -> Iterator[Path]:
    """Yield a temporary path. On success it is recorded and renamed to `path`.

    Args:
        sync: Also flush the manifest to disk.
        keep_suffix: End the temporary path with the suffix of `path`, from which encoders infer the format.
    """
    name = path.name if len(os.fsencode(path.name)) <= MAX_STAGED_NAME_BYTES else hash_name(path.name)
    staged = path.with_name(f".{name}.partial{path.suffix if keep_suffix else ''}")
    with wrap_write_errors(path):
        validate_output(path)
        if not path.parent.is_dir():
            path.parent.mkdir(parents=True, exist_ok=True)
        staged.unlink(missing_ok=True)  # Left by a killed process.
        try:
            yield staged
            # Recorded first, so that the manifest covers whichever version a crash leaves.
            _record_file(path.absolute(), staged, sync)
            staged.replace(path)
        except BaseException:
            staged.unlink(missing_ok=True)
            raise


def write_output(path: Path, content: bytes | str) -> None:
    """Write atomically but without fsync, for jobs with many small files. Text is encoded as UTF-8."""
    with stage_output(path) as staged:
        staged.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def stage_directory(job: OutputJob) -> Iterator[Path]:
    """Yield an empty temporary directory. On success its files become the output of `job`, which is not active yet.

    The files of an earlier job stay in place until then.
    """
    root = job.directory / STAGING_NAME
    is_new = not job.directory.exists()
    shutil.rmtree(root, ignore_errors=True)  # Left by a killed process.
    try:
        with wrap_write_errors(job.directory):
            root.mkdir(parents=True)
            with OutputJob(job.command, root):
                yield root
            _commit_staged_files(root, job)
    except OutputError as error:
        raise OutputError(str(error).replace(str(root), str(job.directory))) from error
    finally:
        shutil.rmtree(root, ignore_errors=True)
        if is_new:
            with suppress(OSError):  # It is empty only after a failure.
                job.directory.rmdir()


def _commit_staged_files(root: Path, job: OutputJob) -> None:
    (root / MANIFEST_NAME).unlink(missing_ok=True)
    targets = {path: job.directory / path.relative_to(root) for path in root.rglob("*") if path.is_file()}
    for target in targets.values():
        job.validate_path(target)
    # All entries are written before the first removal, so that a full disk leaves the earlier files intact.
    for staged, target in targets.items():
        job.record_file(target, staged)
    job.remove_earlier_files(keep_manifest=True)
    _move_entries(root, job.directory)


def _move_entries(source: Path, destination: Path) -> None:
    """Rename whole directories where possible, so that an interrupt rarely leaves a partial dataset."""
    for path in list(source.iterdir()):
        if (destination / path.name).is_dir():
            _move_entries(path, destination / path.name)
        else:
            path.replace(destination / path.name)
