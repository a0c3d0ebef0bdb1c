"""Stopping cleanly on SIGTERM and SIGINT."""

import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

log = logging.getLogger(__name__)

SignalHandler = Callable[[int, FrameType | None], object]


class Terminated(KeyboardInterrupt):
    """The process received SIGTERM."""


def has_saved_checkpoint(interrupt: KeyboardInterrupt) -> bool:
    """Return whether `interrupt` has a note, which names the checkpoint that it caused."""
    return hasattr(interrupt, "__notes__")


@contextmanager
def raise_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise `Terminated`, so that locks and partial files are cleaned up."""

    def raise_terminated(number: int, frame: FrameType | None) -> None:
        # Slurm signals every process and torchrun forwards the signal, so it may arrive twice.
        if not isinstance(sys.exception(), KeyboardInterrupt):
            raise Terminated

    with _replace_handler(signal.SIGTERM, raise_terminated):
        yield


class DeferredSignal:
    """A context manager that holds back SIGTERM and SIGINT until `deliver` or its exit.

    `number` is the pending signal, or 0. A second SIGINT raises KeyboardInterrupt at once.
    """

    number = 0

    def __enter__(self) -> "DeferredSignal":
        self._handlers = ExitStack()
        for number in (signal.SIGTERM, signal.SIGINT):
            self._handlers.enter_context(_replace_handler(number, self._record_signal))
        return self

    def __exit__(self, *exception_info: object) -> None:
        number, self.number = self.number, 0
        self._handlers.close()
        if number:
            signal.raise_signal(number)

    def deliver(self, number: int, message: str) -> None:
        """Log `message`, and pass the signal `number` to the previous handler, which may return."""
        log.warning("%s", message)
        self.number = number
        try:
            self.__exit__()
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(message)
            raise
        self.__enter__()

    def _record_signal(self, number: int, frame: FrameType | None) -> None:
        if number == self.number == signal.SIGINT:
            self.number = 0
            raise KeyboardInterrupt
        self.number = self.number or number


@contextmanager
def _replace_handler(number: int, handler: SignalHandler) -> Iterator[None]:
    """Install `handler`, unless the signal is ignored or Python cannot restore its handler."""
    previous = signal.getsignal(number)
    if previous in (None, signal.SIG_IGN) or threading.current_thread() != threading.main_thread():
        yield
        return
    signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)
