"""A real kernel that starts quickly, as a fork of a process that has done its imports."""

import fcntl
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from tests.support.processes import wait_until

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["__main__", "tests.support.kernel_imports"], on_error="fail")


class ForkedKernel:
    """Replaces the `Popen` with which jupyter_client starts ipykernel.

    The interpreter's own options, such as -P, have no effect, and the kernel's parent is the fork
    server. A test of either needs a new interpreter.
    """

    stdout = stderr = None

    def __init__(self, command, *, env, cwd, stdout, stderr, pass_fds=(), **_):
        self.stdin = Path(os.devnull).open("r+b")  # noqa: SIM115 (jupyter_client closes it)
        aliases = {subprocess.DEVNULL: self.stdin.fileno()}
        sources = {1: stdout or 1, 2: stderr or 2} | {number: number for number in pass_fds}
        # multiprocessing passes a Connection's descriptor to the child.
        descriptors = {
            number: Connection(os.dup(aliases.get(source, source)))
            for number, source in sources.items()
        }
        arguments = command[command.index("ipykernel_launcher") :]
        self._process = _context.Process(
            target=_run_kernel, args=(arguments, dict(env), cwd, descriptors), daemon=True
        )
        self._process.start()
        self.pid = self._process.pid
        # jupyter_client signals the kernel's process group, which is ours until its setsid().
        wait_until(lambda: os.getpgid(self.pid) == self.pid)

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run_kernel(arguments, variables, directory, descriptors):
    os.setsid()
    # Copy every descriptor above the target numbers first, so that dup2 overwrites no source.
    copies = {
        number: fcntl.fcntl(connection, fcntl.F_DUPFD, max(descriptors) + 1)
        for number, connection in descriptors.items()
    }
    for number, descriptor in copies.items():
        os.dup2(descriptor, number)
    os.chdir(directory or ".")
    os.environ.clear()
    os.environ.update(variables)
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__")
