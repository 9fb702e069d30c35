"""The commands that need no settings: the demo and the sandbox."""

import os
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from opslib.cli.notebooks import copy_notebooks
from opslib.errors import OpsError, UsageError
from opslib.launch import jupyter_extension
from opslib.model.kinds import KINDS, PROJECTS
from opslib.runs.directory import get_runs_root
from opslib.runtime.signals import ignore_signals, interrupt_on_sigterm
from opslib.sandbox.demo import run_demo
from opslib.sandbox.environment import (
    UNSET_VARIABLES,
    Sandbox,
    open_sandbox,
    open_snapshot_sandbox,
)

LAB_DIRECTORY_NAME = "lab"
_SHUTDOWN_TIMEOUT_SECONDS = 15
_POLL_SECONDS = 0.2

Switch = Annotated[bool, Parameter(negative=())]


def demo() -> None:
    """Backfill a sandbox, inject drift, reconcile, repair, and take a record down."""
    with interrupt_on_sigterm():
        run_demo()


def sandbox(
    *,
    empty: Switch = False,
    lab: Switch = False,
    snapshot_file: Annotated[str | None, Parameter(name="--from")] = None,
) -> None:
    """Keep a sandbox running until Ctrl-C, and print the variables that select it.

    Parameters
    ----------
    empty
        Start with a mirror that stores only projects, instead of a full one with drift.
    lab
        Open the notebooks in JupyterLab, with the variables set.
    snapshot_file
        Serve a private copy of this file from "opslib snapshot", instead of synthetic data.
    """
    if lab and not find_spec("jupyterlab"):
        raise UsageError('JupyterLab is not installed. Run "make lab", or install the lab extra.')
    if snapshot_file is None:
        context = open_sandbox(seeded=[PROJECTS] if empty else KINDS.values())
    elif empty or not snapshot_file.strip():
        raise UsageError("--from needs a snapshot file, and cannot be combined with --empty.")
    else:
        context = open_snapshot_sandbox(Path(snapshot_file).expanduser())
    with suppress(KeyboardInterrupt), interrupt_on_sigterm(), context as environment:
        notification_id = None
        if snapshot_file is None:
            environment.start_mongodb()
            notification_id = None if empty else environment.inject_drift()
        _print_instructions(environment, notification_id)
        if lab:
            _run_lab(environment)
        else:
            # signal.pause() would miss a signal that comes just before it, or to another thread.
            while True:
                time.sleep(_POLL_SECONDS)


def _print_instructions(environment: Sandbox, notification_id: str | None) -> None:
    for name, value in environment.variables.items():
        print(f"export {name}={shlex.quote(value)}")
    print(f"unset {' '.join(UNSET_VARIABLES)}")
    if notification_id:
        print(f"# Published comments are hidden. Try: opslib investigate {notification_id}")
    if "OPSLIB_RUNS" in environment.variables:
        print("# The runs of this sandbox are deleted with it.")
    print("# Paste the lines above into a new shell, and use it for nothing else.")
    print("# Ctrl-C ends the sandbox.", flush=True)


def _run_lab(environment: Sandbox) -> None:
    """Serve the runs directory, so that each run can be opened, with copies of the notebooks."""
    with environment.patch_environment():
        runs_root = get_runs_root().resolve()
        copy_notebooks(str(runs_root / LAB_DIRECTORY_NAME))
        # A kernel starts in its notebook's directory, and a terminal does not activate the venv.
        os.environ["OPSLIB_RUNS"] = str(runs_root)
        os.environ["PATH"] = os.pathsep.join(
            [str(Path(sys.executable).parent), *os.get_exec_path()]
        )
        command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={runs_root}"]
        command.append(f"--LabApp.default_url=/lab/tree/{LAB_DIRECTORY_NAME}")
        # A login shell, the default without a terminal, would reset PATH from /etc/profile.
        shell = os.environ.get("SHELL", "sh")
        command += ["--ServerApp.terminado_settings", f"shell_command={[shell]!r}"]
        command += ["--ServerApp.jpserver_extensions", f"{jupyter_extension.__name__}=True"]
        command.append("--allow-root")  # a container often has no other user
        with subprocess.Popen(command, cwd=runs_root) as server:
            try:
                exit_code = server.wait()
            finally:
                with ignore_signals():
                    _stop_server(server)
    if exit_code:
        raise OpsError(f"JupyterLab exited with code {exit_code}. Its log is above.")


def _stop_server(server: subprocess.Popen[bytes]) -> None:
    """Let JupyterLab stop its kernels, which could otherwise write to a deleted sandbox."""
    server.terminate()
    try:
        server.wait(_SHUTDOWN_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        server.kill()
        server.wait()
