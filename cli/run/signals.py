"""Lets a request to terminate unwind the command as Ctrl-C does, so that it cancels its run and tidies up."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator

NAMES = ("SIGTERM", "SIGHUP", "SIGBREAK")


@contextlib.contextmanager
def terminating_as_interrupt() -> Iterator[None]:
    def interrupt(number: int, _frame: object) -> None:
        raise KeyboardInterrupt(number)

    # Only the main thread may set handlers. A signal that is ignored, as under nohup, stays so.
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in NAMES if is_main_thread and hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def exit_code(interrupt: KeyboardInterrupt) -> int:
    """As a shell reports it."""
    return 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)
