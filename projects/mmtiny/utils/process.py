"""CPU features, and process-wide allocator and garbage collector settings.

`configure_malloc` and `skip_gc_at_exit` cannot be undone, so only the command line and the study worker call them.
"""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Parameters of mallopt, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def has_cpu_feature(feature: str) -> bool:
    """Whether /proc/cpuinfo lists `feature`. Always False outside Linux."""
    path = Path("/proc/cpuinfo")
    return path.exists() and feature in path.read_text()


def configure_malloc() -> None:
    """Make glibc retain large freed blocks, so that each iteration does not page-fault its activations again."""
    import ctypes  # Deferred, as every command imports this module.
    import platform

    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)


@contextmanager
def pause_gc() -> Iterator[None]:
    """Disable the cyclic garbage collector in this context. Use it only for code that creates little garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def skip_gc_at_exit() -> None:
    """Skip the final garbage collection, which takes almost a second once torch is imported."""
    atexit.register(_freeze_gc)


def _freeze_gc() -> None:
    if "triton" not in sys.modules:  # Triton would report its uncollected objects as leaks.
        gc.freeze()
