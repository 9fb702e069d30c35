"""Runs commands and notebook cells in the test's process, which is ten times faster than a kernel.

The job then saves its own record and posts its own alert, as it does in a script. Tests of the
launcher, the streams, the log or the executed notebook need `run_cli` instead.
"""

import io
import json
import os
from contextlib import redirect_stderr, redirect_stdout, suppress
from importlib.resources import files
from subprocess import CompletedProcess
from unittest.mock import patch

from opslib import OpsError
from opslib.cli import main
from opslib.runs.directory import RunDirectory, get_runs_root

LAUNCH_JOB_TARGET = "opslib.cli.jobs.launch_job"


def run_cli_in_process(*arguments, **variables):
    """Run the opslib command as `run_cli` does, but without a child process or a job's kernel."""
    with (
        patch(LAUNCH_JOB_TARGET, _run_job_notebook),
        patch.dict(os.environ, variables),
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
    ):
        exit_code = main(map(str, arguments))
    return CompletedProcess(arguments, exit_code, stdout.getvalue(), stderr.getvalue())


def _run_job_notebook(job, parameters):
    """Run the cells of the job's packaged notebook, and return the run's directory."""
    notebook = json.loads(files("opslib.notebooks").joinpath(f"{job}.ipynb").read_bytes())
    earlier_directories, namespace = set(get_runs_root().glob("*/")), {}
    with suppress(OpsError):  # result.json has the error and the exit code
        for cell in notebook["cells"]:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), namespace)
            if "parameters" in cell["metadata"].get("tags", ()):
                namespace |= parameters.model_dump(mode="json", exclude_none=True)
    [directory] = map(RunDirectory, set(get_runs_root().glob("*/")) - earlier_directories)
    assert directory.read_result().status != "running", f"{job}.ipynb did not finish its run"
    return directory
