"""A notebook under plain papermill, and `opslib runs attach`."""

import os
import shutil
import signal
from pathlib import Path

import nbformat
import pytest
from papermill import PapermillExecutionError, execute_notebook

from opslib.cli import main
from opslib.runs.directory import RunDirectory
from opslib.runs.manifest import verify_run
from tests.support.processes import (
    PAPERMILL,
    get_only_run,
    has_ended,
    run_command,
    start_process,
    wait_until,
)
from tests.support.stored_runs import read_files


def wait_for_kernel_pid():
    return int(wait_until(lambda: Path("waiting").exists() and Path("waiting").read_text()))


def test_attach_after_drift_adds_files_and_replaces_none(stub_notebook, webhook_posts, capsys):
    parameters = ["-p", "act", "drift", "-p", "live", "false", "-p", "ticket", "OPS-1"]
    process = run_command(PAPERMILL, stub_notebook, "out.ipynb", *parameters)

    directory = RunDirectory(get_only_run())
    assert process.returncode == 1
    assert f"NotCleanError: One row drifted. See {directory.path}" in process.stderr
    assert directory.read_result().parameters["live"] is False
    original_files = read_files(directory)
    assert {"stub.ipynb", "report.html", "manifest.json"} <= original_files.keys()

    assert main(["runs", "attach", "out.ipynb"]) == 0
    assert capsys.readouterr().out.endswith(f"\n{directory.path}\n")
    files = read_files(directory)
    assert original_files.items() < files.items()
    nbformat.validate(nbformat.reads(files["stub.attached.ipynb"].decode(), as_version=4))
    assert b"OPS-1" in files["stub.attached.ipynb"]
    assert b"Site plan" in files["report.attached.html"]
    assert b"stopped here" not in files["report.attached.html"]
    assert verify_run(directory).integrity == "verified"

    for path in ("out.ipynb", directory.path / "stub.ipynb"):
        assert main(["runs", "attach", str(path)]) == 0
        assert read_files(directory) == files
    assert len(webhook_posts) == 1

    (directory.path / "report.attached.html").write_text("edited")
    assert verify_run(directory).changed_files == {"report.attached.html": "modified"}


def test_attach_after_runs_root_moved_finds_run(stub_notebook, monkeypatch):
    execute_notebook(stub_notebook, "out.ipynb")
    name = get_only_run().name
    shutil.move("runs", "archive")
    monkeypatch.setenv("OPSLIB_RUNS", "archive")

    assert main(["runs", "attach", "out.ipynb"]) == 0
    assert Path("archive", name, "report.attached.html").is_file()


def test_attach_redacts_values_of_rejected_parameters(stub_notebook):
    parameters = {"apim_key": "planted-key", "login": "planted-login", "pin": 90817}
    with pytest.raises(PapermillExecutionError, match="Unknown parameter"):
        execute_notebook(stub_notebook, "out.ipynb", parameters)

    assert main(["runs", "attach", "out.ipynb"]) == 0

    content = b"".join(read_files(RunDirectory(get_only_run())).values())
    assert b'apim_key = \\"***\\"' in content
    assert b"planted" not in content
    assert b" 90817" not in content


def test_papermill_with_blank_yaml_value_is_rejected(stub_notebook):
    Path("parameters.yaml").write_text("live: true\nreason:\n")

    process = run_command(PAPERMILL, stub_notebook, "out.ipynb", "-f", "parameters.yaml")

    assert "Invalid reason: it is blank" in process.stderr
    assert RunDirectory(get_only_run()).read_result().exit_code == 2


def test_attach_rejects_running_run_and_finalizes_killed_run(stub_notebook, capsys):
    with start_process(PAPERMILL, stub_notebook, "out.ipynb", "-p", "act", "wait") as papermill:
        kernel_pid = wait_for_kernel_pid()
        assert main(["runs", "attach", "out.ipynb"]) == 2
        assert "still running" in capsys.readouterr().err
        os.kill(kernel_pid, signal.SIGKILL)
        papermill.communicate()

    assert main(["runs", "attach", "out.ipynb"]) == 0
    directory = RunDirectory(get_only_run())
    assert directory.read_result().status == "interrupted"
    assert verify_run(directory).integrity == "verified"
    cells = nbformat.read(directory.path / "stub.ipynb", as_version=4).cells
    statuses = {cell.source: cell.metadata.get("papermill", {}).get("status") for cell in cells}
    assert (statuses["run.write_rows()"], statuses["run.finish()"]) == ("failed", "pending")


def test_kernel_exits_when_papermill_is_terminated(stub_notebook):
    with start_process(PAPERMILL, stub_notebook, "out.ipynb", "-p", "act", "wait") as papermill:
        kernel_pid = wait_for_kernel_pid()
        papermill.terminate()
        wait_until(lambda: has_ended(kernel_pid))

    assert main(["runs", "attach", "out.ipynb"]) == 0
    assert RunDirectory(get_only_run()).read_result().status == "interrupted"


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "Cannot read"),
        (b"", "is not a notebook"),
        (b"[1, 2]", "is not a notebook"),
        (b'{"format": 1}', "is not a notebook"),
        (b'{"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": [{}]}', "not a notebook"),
        (b"\xff\xfe\x00", "is not a notebook"),
        (b"[" * 200_000, "is not a notebook"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_attach_of_invalid_file_exits_2(content, problem, capsys):
    if content is not None:
        Path("out.ipynb").write_bytes(content)

    assert main(["runs", "attach", "out.ipynb"]) == 2
    assert problem in capsys.readouterr().err


def test_attach_of_unexecuted_notebook_exits_2(stub_notebook, capsys):
    assert main(["runs", "attach", str(stub_notebook)]) == 2
    assert "records no opslib runs" in capsys.readouterr().err
