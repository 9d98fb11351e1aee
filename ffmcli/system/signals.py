"""Conversion of SIGTERM and SIGHUP to KeyboardInterrupt, so that work is saved before exit."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_TERMINATION_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)
]


@contextmanager
def interrupt_on_termination() -> Iterator[list[int]]:
    """Raise KeyboardInterrupt on SIGTERM or SIGHUP, and yield the list of signals received.

    A signal that the program already ignores or handles is unaffected.
    """
    caught: list[int] = []

    def raise_interrupt(signal_number: int, _: Any) -> None:
        caught.append(signal_number)
        raise KeyboardInterrupt

    unhandled = [
        signum for signum in _TERMINATION_SIGNALS if signal.getsignal(signum) == signal.SIG_DFL
    ]
    with _install_handler(unhandled, raise_interrupt):
        yield caught


def ignore_interrupts() -> AbstractContextManager[None]:
    """Ignore SIGINT, SIGTERM and SIGHUP, as a closing terminal or a user may send several."""
    # `getsignal` is falsy for the default action, and for a handler that Python cannot restore.
    return _install_handler(
        filter(signal.getsignal, (signal.SIGINT, *_TERMINATION_SIGNALS)), signal.SIG_IGN
    )


@contextmanager
def _install_handler(signal_numbers: Iterable[int], handler: Any) -> Iterator[None]:
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        signal_number: signal.signal(signal_number, handler)
        for signal_number in signal_numbers
        if is_main_thread
    }
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)
