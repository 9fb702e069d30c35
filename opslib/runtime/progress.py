"""A progress bar, displayed only on a terminal or in an interactive notebook."""

import sys
import threading
from contextlib import suppress
from typing import Any, NoReturn

from tqdm import tqdm

from opslib.runtime.ipython import get_launcher_stderr, is_interactive_kernel

_FORMAT = "{desc}: {percentage:3.0f}% |{bar:24}| {n:,} of {total:,}, {remaining} remaining"

# tqdm's own lock is a named semaphore, which a killed process would leak.
tqdm.set_lock(threading.RLock())


class _NotebookStream:
    """A file for tqdm that is one output of a cell. The output is empty once the bar closes."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self._output = sys.modules["IPython"].display.display(
            {"text/plain": ""}, raw=True, display_id=True
        )

    def write(self, text: str) -> None:
        if text:
            self._output.update({"text/plain": text.strip()}, raw=True)

    def flush(self) -> None:
        """Each write is sent at once."""


class ProgressBar:
    """One bar at a time, with the time left. Create it on the main thread; call it from any."""

    def __init__(self) -> None:
        self._in_notebook = is_interactive_kernel()
        self._lock = threading.Lock()
        self._bar: tqdm[NoReturn] | None = None
        self._file: Any = None

    def __call__(self, label: str, done: int, total: int) -> None:
        """Report that the task `label` has processed `done` of `total` rows."""
        with self._lock, suppress(OSError):
            if self._bar is not None and (self._bar.desc != label or done < self._bar.n):
                self._close_bar()
            if self._bar is None:
                self._bar = self._open_bar(label, done, total) if done < total else None
            else:
                self._bar.total = max(total, done)
                self._bar.update(done - self._bar.n)

    def close(self) -> None:
        """Remove the bar at the end of a step."""
        with self._lock, suppress(OSError):
            self._close_bar()
            self._file = None

    def _open_bar(self, label: str, done: int, total: int) -> tqdm[NoReturn] | None:
        if self._file is None:
            self._file = (
                _NotebookStream() if self._in_notebook else get_launcher_stderr() or sys.stderr
            )
        if not self._in_notebook and not self._file.isatty():
            return None
        # No smoothing: requests come in bursts, between waits for the rate limit.
        return tqdm(
            desc=label,
            initial=done,
            total=total,
            file=self._file,
            bar_format=_FORMAT,
            leave=False,
            position=0,
            miniters=1,
            smoothing=0,
        )

    def _close_bar(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.close()
