"""The manifest of an output directory: an append-only JSON Lines log of the files that mmtiny wrote under it.

File names and inputs are stored as hashes. Files are identified by content, so a copied directory stays valid.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgspec

from mmtiny.errors import OutputError
from mmtiny.utils.hashing import hash_file, hash_json

MANIFEST_NAME = ".mmtiny-manifest"
# The most directories between a file and its manifest, as in interrupted/yolo/ or labels/train/.
MAX_DEPTH = 2


class ManifestEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    """One version of one file. `subdirectory` is a POSIX path relative to the manifest."""

    subdirectory: str
    name_hash: str
    content_hash: str
    command: str = ""
    job_id: str = ""
    is_prediction: bool = False


def hash_name(name: str) -> str:
    return hash_json(os.fsencode(name))


def is_regular_file(path: Path) -> bool:
    return path.is_file(follow_symlinks=False)


@lru_cache(maxsize=256)  # Path.relative_to costs as much as writing a small file.
def _get_relative_path(directory: Path, base_directory: Path) -> str:
    return directory.relative_to(base_directory).as_posix()


def get_manifest_path(directory: Path) -> Path:
    """Raises OutputError if appending would modify the target of a symbolic link."""
    path = directory / MANIFEST_NAME
    if path.is_symlink():
        raise OutputError(f"{path} is a symbolic link. Remove it or choose another output directory.")
    return path


def append_entry(path: Path, entry: ManifestEntry, sync: bool = False) -> None:
    """Append to the manifest at `path` with one system call, so that concurrent processes do not interleave."""
    with path.open("ab") as file:
        # The leading newline terminates a line that a failed write has truncated.
        file.write(b"\n" + msgspec.json.encode(entry))
        if sync:
            file.flush()
            os.fsync(file.fileno())


class Manifest:
    """A snapshot of the manifest in `directory`; empty if there is none."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.entries: dict[str, dict[str, list[ManifestEntry]]] = {}
        path = directory / MANIFEST_NAME
        decoder = msgspec.json.Decoder(ManifestEntry)
        with suppress(OSError):
            for line in path.read_bytes().splitlines() if path.is_file() else ():
                with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                    self.add_entry(decoder.decode(line))

    def add_entry(self, entry: ManifestEntry) -> None:
        self.entries.setdefault(entry.subdirectory, {}).setdefault(entry.name_hash, []).append(entry)

    def get_versions(self, path: Path) -> list[ManifestEntry]:
        """All entries for `path`, which is under `directory`, oldest first."""
        return self.entries.get(_get_relative_path(path.parent, self.directory), {}).get(
            hash_name(path.name), []
        )

    def find_entry(self, path: Path) -> ManifestEntry | None:
        """The newest entry that matches the current content of `path`."""
        versions = self.get_versions(path)
        if not versions or not is_regular_file(path):
            return None
        actual_hash = hash_file(path)
        return next((entry for entry in reversed(versions) if entry.content_hash == actual_hash), None)

    def list_recorded_paths(self) -> Iterator[Path]:
        """Existing paths that have an entry, modified or not. `directory` must be a resolved path."""
        for subdirectory, versions in self.entries.items():
            parent = self.directory / subdirectory
            # Symbolic links and ".." in an entry could lead outside the directory.
            if parent.is_dir() and parent.resolve() == parent and parent.is_relative_to(self.directory):
                yield from (path for path in sorted(parent.iterdir()) if hash_name(path.name) in versions)


class ManifestCache:
    """Looks up files in the manifests of their parent directories, and reads each manifest once."""

    def __init__(self) -> None:
        self.manifests: dict[Path, Manifest] = {}
        self.enclosing_manifests: dict[Path, list[Manifest]] = {}
        self.resolved_directories: dict[Path, Path] = {}

    def get_manifest(self, directory: Path) -> Manifest:
        if directory not in self.manifests:
            self.manifests[directory] = Manifest(directory)
        return self.manifests[directory]

    def resolve_parent(self, path: Path) -> Path:
        """`path` with symbolic links resolved in all components but the last."""
        if path.parent not in self.resolved_directories:
            self.resolved_directories[path.parent] = path.parent.resolve()
        return self.resolved_directories[path.parent] / path.name

    def _list_manifests(self, directory: Path) -> list[Manifest]:
        if directory not in self.enclosing_manifests:
            candidates = [directory, *directory.parents[:MAX_DEPTH]]
            self.enclosing_manifests[directory] = [self.get_manifest(candidate) for candidate in candidates]
        return [manifest for manifest in self.enclosing_manifests[directory] if manifest.entries]

    def get_versions(self, path: Path) -> list[ManifestEntry]:
        path = self.resolve_parent(path)
        return [
            entry for manifest in self._list_manifests(path.parent) for entry in manifest.get_versions(path)
        ]

    def find_entry(self, path: Path) -> ManifestEntry | None:
        """The entry of `path` if mmtiny wrote it and it is unmodified."""
        path = self.resolve_parent(path)
        entries = (manifest.find_entry(path) for manifest in self._list_manifests(path.parent))
        return next(filter(None, entries), None)

    def find_predictions(self, directory: Path, names: Iterable[str]) -> set[str]:
        """Those `names` in `directory` that mmtiny wrote as predictions, even if they were edited since."""
        directory = directory.resolve()
        predictions: set[str] = set()
        tables = [
            table
            for manifest in self._list_manifests(directory)
            if (table := manifest.entries.get(_get_relative_path(directory, manifest.directory)))
        ]
        for name in names if tables else ():
            name_hash = hash_name(name)
            if any(table[name_hash][-1].is_prediction for table in tables if name_hash in table):
                predictions.add(name)
        return predictions
