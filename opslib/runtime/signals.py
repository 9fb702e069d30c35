"""Every way of stopping a run becomes a KeyboardInterrupt, which leaves a record."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from opslib.common.clock import Clock
from opslib.runtime.ipython import is_orphaned

_POLL_SECONDS = 0.02


def interrupt_on_sigterm() -> AbstractContextManager[None]:
    """Treat SIGTERM as Ctrl-C, unless the program has set its own handler."""
    if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return nullcontext()
    return _override_handler(signal.SIGTERM, signal.default_int_handler)


@contextmanager
def ignore_signals() -> Iterator[None]:
    """Ignore SIGINT and SIGTERM, so that a second signal cannot interrupt saving the record."""
    with (
        _override_handler(signal.SIGINT, signal.SIG_IGN),
        _override_handler(signal.SIGTERM, signal.SIG_IGN),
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
            if signal.getsignal(number) is signal.default_int_handler:
                stack.enter_context(_override_handler(number, lambda *_: clock.stop()))
        yield
    clock.raise_if_cancelled()
