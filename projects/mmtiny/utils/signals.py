"""Handlers for SIGINT and SIGTERM that let a job save its state before it exits."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def defer_interrupts() -> Iterator[threading.Event]:
    """Yield an event that SIGINT and SIGTERM set instead of raising. Repeated signals have no further effect."""
    interrupt_event = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupt_event
        return

    def set_event(signal_number: int, frame: FrameType | None) -> None:
        interrupt_event.set()

    previous_handlers = [signal.signal(signal_number, set_event) for signal_number in SIGNALS]
    try:
        yield interrupt_event
    finally:
        for signal_number, handler in zip(SIGNALS, previous_handlers, strict=True):
            signal.signal(signal_number, handler)


@contextmanager
def raise_first_interrupt() -> Iterator[None]:
    """Raise KeyboardInterrupt on the first SIGINT or SIGTERM, and ignore repeats so that cleanup completes.

    A signal that the application ignores or handles itself keeps its handler.
    """
    is_raised = False

    def raise_once(signal_number: int, frame: FrameType | None) -> None:
        nonlocal is_raised
        if not is_raised:
            is_raised = True
            raise KeyboardInterrupt

    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        signal_number: signal.signal(signal_number, raise_once)
        for signal_number in SIGNALS
        if is_main_thread and signal.getsignal(signal_number) in (signal.SIG_DFL, signal.default_int_handler)
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def ignore_interrupts(worker_id: int) -> None:
    """A `worker_init_fn` for data loader workers, which must keep running until the current iteration ends."""
    for signal_number in SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
