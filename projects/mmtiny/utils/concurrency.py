"""Thread pools for pipeline stages. Image decoders and inference runtimes release the GIL."""

import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

PREFETCH_FACTOR = 2


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use."""
    return os.process_cpu_count() or 1


def get_thread_count() -> int:
    """Return OMP_NUM_THREADS, which torch reads and torchrun sets, or else the CPU count."""
    value = os.environ.get("OMP_NUM_THREADS", "")
    if value.isdecimal() and int(value) > 0:
        return int(value)
    return get_cpu_count()


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], num_threads: int
) -> Generator[Result]:
    """Yield `function(item)` in input order, prefetching `PREFETCH_FACTOR` items per thread.

    If `num_threads` is 0, `function` runs on the calling thread. Closing the generator cancels pending calls.
    """
    if num_threads == 0:
        yield from map(function, items)
        return
    executor = ThreadPoolExecutor(num_threads)
    try:
        yield from executor.map(function, items, buffersize=PREFETCH_FACTOR * num_threads)
    finally:
        executor.shutdown(cancel_futures=True)
