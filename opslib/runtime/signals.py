"""Every way of stopping a run becomes a KeyboardInterrupt, which leaves a record."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from opslib.common.clock import Clock
from opslib.runtime.ipython import is_orphaned

_POLL_SECONDS = 0.02


def _interrupt_once(*_: object) -> None:
    # A closing terminal and its shell each send SIGHUP. The second must not stop the cleanup.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    raise KeyboardInterrupt


@contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP as Ctrl-C, unless the program handles one or `nohup` ignores it."""
    handlers = {signal.SIGTERM: signal.default_int_handler, signal.SIGHUP: _interrupt_once}
    with ExitStack() as stack:
        for number, handler in handlers.items():
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.enter_context(_override_handler(number, handler))
        yield


@contextmanager
def ignore_signals() -> Iterator[None]:
    """Ignore SIGINT, SIGTERM and SIGHUP, so that none can interrupt saving the record."""
    with (
        _override_handler(signal.SIGINT, signal.SIG_IGN),
        _override_handler(signal.SIGTERM, signal.SIG_IGN),
        _override_handler(signal.SIGHUP, signal.SIG_IGN),
    ):
        yield


@contextmanager
def interrupt_when_orphaned(clock: Clock) -> Iterator[None]:
    """Raise KeyboardInterrupt, even during a sleep, when the kernel's parent process exits."""
    stopped = threading.Event()

    def poll_parent() -> None:
        while not stopped.wait(_POLL_SECONDS):
            if is_orphaned():
                clock.stop()
                os.kill(os.getpid(), signal.SIGINT)
                return

    threading.Thread(target=poll_parent, name="opslib-parent-poll", daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


@contextmanager
def _override_handler(number: signal.Signals, handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous_handler)


@contextmanager
def defer_interrupts(clock: Clock) -> Iterator[None]:
    """Within the block, a signal that would raise KeyboardInterrupt only stops `clock`.

    So the interrupt is raised where the code checks the clock, or else after the block.
    """
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) in (signal.default_int_handler, _interrupt_once):
                stack.enter_context(_override_handler(number, lambda *_: clock.stop()))
        yield
    clock.raise_if_cancelled()
