"""Prefetching image metadata in a second process while the annotations are parsed."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import batched
from pathlib import Path

from mmtiny.data.layout.directory_index import DirectoryIndex, PathParts
from mmtiny.errors import UserError
from mmtiny.io.image_reader import read_header
from mmtiny.structures.image import ImageMetadata

CHUNK_SIZE = 2000


def _read_chunk(root: Path, names: tuple[str, ...]) -> list[ImageMetadata | None]:
    """None for an unreadable file, whose error is raised only if an annotation refers to it."""
    results: list[ImageMetadata | None] = []
    for name in names:
        try:
            results.append(read_header(root / name))
        except UserError:
            results.append(None)
    return results


def _prefetch_files(root: Path, files: list[tuple[PathParts, str]]) -> None:
    """Load the annotation files into the page cache, so that the parser does not block on each one."""
    for parts, name in files:
        with suppress(OSError), open(os.path.join(root, *parts, name), "rb", buffering=0) as file:  # noqa: PTH118, PTH123
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)


@contextmanager
def open_metadata_reader(
    directory: DirectoryIndex, annotation_files: list[tuple[PathParts, str]]
) -> Iterator[Callable[[str], ImageMetadata]]:
    """Yield a function from an image's path relative to the root to its metadata."""
    read_metadata = lru_cache(maxsize=64)(lambda name: read_header(directory.root / name))
    names = directory.list_image_names()
    # Only fork starts a process without running the caller's script again.
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if len(names) < 2 * CHUNK_SIZE or not can_fork:
        yield read_metadata
        return
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    pool.submit(_prefetch_files, directory.root, annotation_files)
    futures = [
        pool.submit(_read_chunk, directory.root, chunk) for chunk in batched(names, CHUNK_SIZE, strict=False)
    ]
    positions = {name: divmod(index, CHUNK_SIZE) for index, name in enumerate(names)}

    def get_metadata(name: str) -> ImageMetadata:
        chunk_index, offset = positions[name]
        future = futures[chunk_index]
        # Reading in this process is faster than waiting for a chunk that has not started.
        metadata = None if future.cancel() else future.result()[offset]
        return metadata or read_metadata(name)

    try:
        yield get_metadata
    finally:
        pool.shutdown(cancel_futures=True)
