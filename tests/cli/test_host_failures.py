"""Failures of the host: its disk, its streams, its locale and its configuration."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from opslib import OpsError
from opslib.cli import main
from opslib.launch.launcher import launch_job
from opslib.report import elements, record
from opslib.runs.directory import RunDirectory
from opslib.runs.listing import list_stored_runs
from tests.support.processes import OPSLIB, get_only_run, run_command
from tests.support.stored_runs import create_stored_run
from tests.support.stub_job import StubJob

PRIVATE_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def run_shell(script, prefix=()):
    """Run `script`, in which `opslib` is this interpreter's."""
    return run_command(
        [*prefix, "sh", "-c", f'opslib() {{ {shlex.join(OPSLIB)} "$@"; }}; {script}']
    )


@pytest.mark.parametrize("arguments", [["reconcile", "--lvie"], ["recncile"], ["runs", "check"]])
def test_main_with_bad_argument_or_setting_posts_once(arguments, webhook_posts):
    assert main(arguments) == 2
    assert len(webhook_posts) == 1


def test_run_directory_that_cannot_be_created_posts_once(webhook_posts, capsys):
    Path("runs").write_text("a file")

    assert main(["reconcile"]) == 2
    assert "Set OPSLIB_RUNS" in capsys.readouterr().err
    assert len(webhook_posts) == 1

    with pytest.raises(OpsError, match="Set OPSLIB_RUNS"):
        StubJob.start()
    assert len(webhook_posts) == 2


@pytest.mark.cold_kernel
def test_kernel_that_cannot_start_fails_run_and_posts_once(webhook_posts, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")

    assert main(["reconcile"]) == 1

    assert "/no/such/python" in RunDirectory(get_only_run()).read_result().verdict
    assert len(webhook_posts) == 1


@pytest.mark.parametrize("kilobytes", [72, 256])
def test_full_disk_during_live_run_fails_once(create_environment, webhook_posts, kilobytes):
    mount = f"mkdir -p runs && mount -t tmpfs -o size={kilobytes}k tmpfs runs"
    if not shutil.which("unshare") or run_shell(mount, PRIVATE_MOUNTS).returncode:
        pytest.skip("This host does not allow a private tmpfs mount.")
    create_environment().seed_mirror("projects", "documents")

    script = f"{mount}; opslib backfill --live; code=$?; cp runs/*/result.json .; exit $code"
    process = run_shell(script, PRIVATE_MOUNTS)

    output = process.stdout + process.stderr
    assert process.returncode == 1
    assert output.count("No space left on device") == 1
    assert "Traceback" not in output
    assert json.loads(Path("result.json").read_text())["status"] == "failed"
    assert len(webhook_posts) == 1


def test_report_that_cannot_be_saved_keeps_comparison(stub_notebook, webhook_posts, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(record, "write_report", raise_disk_full)

    directory = launch_job("stub", {"act": "drift"}, notebook=stub_notebook)

    result = directory.read_result()
    assert (result.status, result.drift, result.summary) == ("failed", 1, ["[stub] live=False"])
    assert "One row drifted." in result.verdict
    assert "Site plan" in directory.findings_file.read_text()
    assert len(webhook_posts) == 1


def test_view_that_cannot_be_rendered_keeps_result(monkeypatch):
    monkeypatch.setattr(elements, "build_table_context", lambda _: 1 / 0)

    run = StubJob.run(act="drift")

    assert run.folder.read_result().exit_code == 3
    assert "could not be rendered" in run.folder.report_file.read_text()


def test_failure_after_comparison_keeps_findings():
    with pytest.raises(OpsError):
        StubJob.run(act="drift,crash")

    assert "Site plan" in (get_only_run() / "findings.csv").read_text()


@pytest.mark.parametrize(
    ("command", "expected_exit_code"),
    [
        ("runs >/dev/full", 1),
        ("--help >/dev/full", 1),
        ("runs >/dev/full 2>/dev/full", 1),
        ("recncile 2>/dev/full", 2),
        ("runs >&- 2>&- <&-", 0),
    ],
)
def test_command_with_unwritable_stream_has_documented_exit_code(command, expected_exit_code):
    process = run_shell(f"mkdir runs; opslib {command}")

    assert process.returncode == expected_exit_code
    assert "Traceback" not in process.stderr
    assert len(process.stderr.splitlines()) <= 1


@pytest.mark.parametrize(
    ("redirection", "expected_exit_code"), [(">/dev/full 2>/dev/full", 1), (">&- 2>&-", 0)]
)
def test_job_with_unwritable_streams_saves_run(
    environment, webhook_posts, redirection, expected_exit_code
):
    assert run_shell(f"opslib reconcile {redirection}").returncode == expected_exit_code

    assert RunDirectory(get_only_run()).read_result().status == "clean"
    assert len(webhook_posts) == expected_exit_code


def test_command_with_ascii_locale_escapes_text():
    directory, _ = create_stored_run(operator="Tŝilhqot'in")

    process = run_shell(
        f"PYTHONIOENCODING=ascii; export PYTHONIOENCODING; opslib runs show {directory.path}"
    )

    assert (process.returncode, process.stderr) == (0, "")
    assert "T\\u015dilhqot'in" in process.stdout


def test_job_with_user_plot_configuration_draws_chart(environment, monkeypatch):
    Path("matplotlibrc").write_text("text.usetex: True\n")
    monkeypatch.setenv("MPLBACKEND", "Qt4Agg")

    assert [main(["reconcile", "--only", "lists"]) for _ in range(2)] == [0, 0]

    report = list_stored_runs(Path("runs"))[0].directory.report_file.read_text()
    assert 'src="data:image/svg+xml;base64,' in report
