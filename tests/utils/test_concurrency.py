import operator
import threading

import pytest

from mmtiny.utils.concurrency import map_in_threads


def test_map_in_threads_preserves_order_and_bounds_prefetch():
    numbers = iter(range(1000))
    results = map_in_threads(operator.neg, numbers, 3)
    assert [next(results) for _ in range(10)] == list(range(0, -10, -1))
    consumed_count = next(numbers)
    assert consumed_count <= 17


def test_map_in_threads_without_threads_runs_on_the_caller():
    assert list(map_in_threads(lambda _: threading.get_ident(), [None], 0)) == [threading.get_ident()]


def test_map_in_threads_yields_results_before_an_error():
    results = map_in_threads(lambda number: 6 // number, [3, 2, 0, 1], 2)
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)
