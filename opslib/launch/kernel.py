"""The kernel of one run: this interpreter, whatever kernels and profiles the user has set up."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync

from opslib.runtime.ipython import LAUNCHER_STDERR_VARIABLE

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_GRACE_PERIOD_SECONDS = 10
_MAX_SOCKET_DIRECTORY_LENGTH = 60


class IsolatedKernelManager(AsyncKernelManager):
    @property
    def kernel_spec(self) -> KernelSpec:
        # -P and ignore_cwd: a pandas.py in the working directory must not be imported.
        command = [sys.executable, "-P", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        options = ["--InteractiveShellApp.ignore_cwd=True", "--HistoryManager.enabled=False"]
        return KernelSpec(argv=command + options, language="python")

    @property
    def process(self) -> subprocess.Popen[bytes]:
        return self.provisioner.process  # type: ignore[no-any-return, union-attr]


@contextmanager
def run_kernel(
    variables: Mapping[str, str], *, quiet: bool, module_directory: Path | None = None
) -> Iterator[IsolatedKernelManager]:
    """Start a kernel with these environment variables, and kill it on exit.

    It logs to our stderr unless `quiet`. `module_directory` is appended to its `sys.path`.
    """
    # A socket's path is limited to about 100 bytes.
    parent = "/tmp" if len(tempfile.gettempdir()) > _MAX_SOCKET_DIRECTORY_LENGTH else None
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent)))
        stderr = os.open(os.devnull, os.O_WRONLY) if quiet else os.dup(2)
        stack.callback(os.close, stderr)
        kernel = IsolatedKernelManager(
            transport="ipc", ip=str(directory / "k"), connection_file=str(directory / "kernel.json")
        )
        isolation = {LAUNCHER_STDERR_VARIABLE: str(stderr), "IPYTHONDIR": str(directory)}
        environment = {**os.environ, **variables, **isolation}
        # The kernel would run this file, and its cells need the inline backend.
        environment.pop("PYTHONSTARTUP", None)
        environment.pop("MPLBACKEND", None)
        if module_directory:
            startup_file = directory / "startup.py"
            startup_file.write_text(f"import sys\nsys.path.append({str(module_directory)!a})\n")
            environment["PYTHONSTARTUP"] = str(startup_file)
        run_sync(kernel.start_kernel)(
            env=environment,
            pass_fds=[stderr],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        process = kernel.process
        stack.callback(run_sync(kernel.cleanup_resources))
        stack.callback(process.wait)
        stack.callback(process.kill)
        yield kernel


class SignalForwarder:
    """While entered, SIGINT, SIGTERM and SIGHUP interrupt the kernel instead of this process."""

    def __init__(self) -> None:
        self.has_received_signal = False
        self.process: subprocess.Popen[bytes] | None = None
        """The kernel's process, while it runs a cell."""
        self._previous_handlers = ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _STOP_SIGNALS:
                # nohup ignores SIGHUP so that the run outlives the terminal.
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                    previous_handler = signal.signal(number, self._handle_signal)
                    self._previous_handlers.callback(signal.signal, number, previous_handler)
        return self

    def __exit__(self, *_: object) -> None:
        self._previous_handlers.close()

    def _handle_signal(self, *_: object) -> None:
        if not self.has_received_signal:
            self.has_received_signal = True
            threading.Thread(target=self._repeat_interrupt, daemon=True).start()

    def _repeat_interrupt(self) -> None:
        """A kernel ignores an interrupt that arrives just before its cell starts."""
        deadline = time.monotonic() + _GRACE_PERIOD_SECONDS
        while process := self.process:
            is_overdue = time.monotonic() > deadline
            with suppress(ProcessLookupError):
                process.send_signal(signal.SIGKILL if is_overdue else signal.SIGINT)
            time.sleep(0.5)
