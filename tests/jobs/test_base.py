"""What every job does, from a script or a notebook."""

import signal
import sys
from pathlib import Path

import nbformat
import pytest

from opslib import NotCleanError, OpsError, StepOrderError, UsageError
from opslib.runs.directory import RunDirectory
from opslib.runs.manifest import verify_run
from tests.support.processes import get_only_run, start_process, wait_until
from tests.support.stub_job import ROW_TEXT, StubJob


def test_step_out_of_order_raises_and_run_stays_open():
    run = StubJob.start()

    with pytest.raises(StepOrderError, match=r"compare_rows\(\) must run before write_rows\(\)"):
        run.write_rows()

    run.compare_rows(), run.write_rows(), run.finish()
    assert run.folder.read_result().status == "clean"


def test_repeated_step_and_finish_change_nothing():
    run = StubJob.start(act="drift")
    first = run.compare_rows()
    run.write_rows()
    with pytest.raises(NotCleanError):
        run.finish()
    record = run.folder.result_file.read_text()

    assert run.compare_rows() is first
    with pytest.raises(NotCleanError):
        run.finish()
    assert run.folder.result_file.read_text() == record


def test_finish_with_missing_step_fails_run():
    run = StubJob.start()
    run.compare_rows()

    with pytest.raises(StepOrderError, match=r"write_rows\(\) never ran"):
        run.finish()
    assert run.folder.read_result().status == "failed"


def test_start_with_unknown_parameter_records_exit_code_2():
    with pytest.raises(UsageError, match='Did you mean "live"'):
        StubJob.start(lvie=True)
    assert RunDirectory(get_only_run()).read_result().exit_code == 2


def test_unexpected_error_reports_location_without_message():
    with pytest.raises(
        OpsError, match=r"KeyError in write_rows \(support/stub_job.py:\d+\)"
    ) as raised:
        StubJob.run(act="crash")
    assert ROW_TEXT not in str(raised.value)


def test_start_with_unwritable_runs_root_names_setting():
    Path("runs").write_text("a file")

    with pytest.raises(UsageError, match="Set OPSLIB_RUNS"):
        StubJob.start()


@pytest.mark.usefixtures("stub_notebook")
def test_sigterm_in_script_records_interrupted():
    script = "from tests.support.stub_job import StubJob; StubJob.run(act='wait')"
    with start_process([sys.executable, "-c", script]) as process:
        wait_until(Path("waiting").exists)
        process.terminate()
        assert process.wait() != 0

    assert RunDirectory(get_only_run()).read_result().status == "interrupted"


def test_run_restores_signal_handlers():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    StubJob.run()
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers


@pytest.mark.full_report
def test_run_from_script_saves_notebook_report_and_manifest():
    run = StubJob.run(act="drift", reason="OPS-1")

    notebook = nbformat.read(run.folder.get_notebook_file("stub"), as_version=4)
    nbformat.validate(notebook)
    outputs = {cell.source: cell.get("outputs") for cell in notebook.cells}
    assert "Site plan" in outputs["run.compare_rows()"][0].data["text/html"]
    assert "OPS-1" in notebook.cells[0].source
    assert "Rows were written" in run.folder.report_file.read_text()
    assert verify_run(run.folder).integrity == "verified"
