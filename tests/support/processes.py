"""The real commands, as child processes."""

import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

OPSLIB = [sys.executable, "-m", "opslib"]
PAPERMILL = [sys.executable, "-m", "papermill", "--no-progress-bar"]


def run_command(command, *arguments, **options):
    command_line = [*command, *map(str, arguments)]
    return subprocess.run(command_line, capture_output=True, text=True, check=False, **options)


@contextmanager
def start_process(command, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, *map(str, arguments)], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition was not met before the timeout"
        time.sleep(0.01)
    return value


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def get_only_run():
    """Return the directory of the one run that this test has started."""
    (path,) = Path("runs").glob("*/")
    return path.absolute()
