"""An operator at a kernel, who runs cells in any order."""

from functools import partial
from pathlib import Path

import nbformat
import pytest

import opslib
from opslib.cli import main
from opslib.runs.listing import list_stored_runs
from tests.support.kernels import execute_cell, get_error, start_kernel
from tests.support.stored_runs import create_stored_run
from tests.support.stub_job import STUB_IMPORT

REPAIR_START = "import opslib\nrun = opslib.Repair.start(live=live, only='lists')"
REPAIR_STEPS = ["run.survey()", "run.plan()", "run.apply('lists')", "run.verify()", "run.finish()"]
STUB_START = f"{STUB_IMPORT}\nrun = StubJob.start(act=act)"


@pytest.fixture
def missing_id(environment):
    """The id of a List item that Eagle publishes and the mirror lacks."""
    record_id = environment.list_published("List")[0]["_id"]
    environment.remove_row("lists", record_id)
    return record_id


def test_repeated_cells_write_once_and_save_record(environment, missing_id, webhook_posts):
    with start_kernel() as kernel:

        def run_cell(source):
            assert get_error(execute_cell(kernel, source)) == ""
            return len(environment.requests), environment.take_snapshot()

        for source in ("live = True", REPAIR_START, *REPAIR_STEPS):
            first_state = run_cell(source)
            if source != REPAIR_START:
                assert run_cell(source) == first_state
            else:
                assert run_cell(source)[1] == first_state[1]

    assert environment.get_row("lists", missing_id)
    runs = list_stored_runs(Path("runs"))
    assert [run.status for run in runs] == ["clean", "interrupted"]
    assert missing_id in runs[0].directory.get_notebook_file("repair").read_text()
    assert all(run.directory.report_file.exists() for run in runs)
    assert webhook_posts == []


def test_step_after_parameter_change_raises_and_writes_nothing(environment, missing_id):
    with start_kernel() as kernel:
        run_cell = partial(execute_cell, kernel)
        for source in ("live = True", REPAIR_START, *REPAIR_STEPS[:2], "live = False"):
            assert get_error(run_cell(source)) == ""

        assert get_error(run_cell("run.apply('lists')")).startswith("StepOrderError: live has")
        assert environment.get_row("lists", missing_id) is None

        assert get_error(run_cell("live = True\nrun.apply('lists')")) == ""
        assert environment.get_row("lists", missing_id)


def test_closing_view_names_notebook_and_parameters(environment, missing_id):
    with start_kernel() as kernel:
        for source in ("live = False", REPAIR_START, *REPAIR_STEPS):
            cell = execute_cell(kernel, source)

    [run] = list_stored_runs(Path("runs"))
    text = cell.outputs[-1].data["text/plain"]
    assert "In repair.ipynb" in text
    assert f"\nplan = '{run.name}'\nlive = True\n" in text
    assert '<p class="ops-verdict planned"><b>Dry run: ' in cell.outputs[-1].data["text/html"]


@pytest.mark.usefixtures("stub_notebook")
def test_step_after_failed_start_raises():
    with start_kernel() as kernel:
        run_cell = partial(execute_cell, kernel)
        assert (
            get_error(run_cell(f"act = 'nothing'\n{STUB_START}\nrun.run_remaining_steps()")) == ""
        )
        assert get_error(run_cell(f"act = 5\n{STUB_START}")).startswith("UsageError")

        for source in ("run.compare_rows()", "run.finish()"):
            assert get_error(run_cell(source)).startswith("StepOrderError: The last start() failed")


@pytest.mark.usefixtures("stub_notebook")
def test_start_inside_run_directory_raises():
    directory, _ = create_stored_run()

    with start_kernel(cwd=directory.path) as kernel:
        error = get_error(execute_cell(kernel, f"act = 'nothing'\n{STUB_START}"))

    assert "audit record" in error
    assert list(Path("runs").iterdir()) == [directory.path.relative_to(Path.cwd())]


@pytest.mark.usefixtures("stub_notebook")
def test_attach_with_outputs_of_earlier_kernel_omits_them():
    sources = [
        "act = 'nothing'",
        STUB_START,
        "run.compare_rows()",
        "run.write_rows()",
        "print(6 * 7)",
    ]
    with start_kernel() as kernel:
        cells = [execute_cell(kernel, source) for source in sources]
    # After a restart the execution counts repeat, so they do not reveal the stale cells.
    with start_kernel() as kernel:
        cells[:3] = [execute_cell(kernel, source) for source in sources[:3]]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "saved.ipynb")

    assert main(["runs", "attach", "saved.ipynb"]) == 0

    run = list_stored_runs(Path("runs"))[0]
    saved_cells = nbformat.read(run.directory.get_notebook_file("stub"), as_version=4).cells
    assert [bool(cell.outputs) for cell in saved_cells[-4:]] == [True, True, False, False]
    assert "Rows were written" not in run.directory.report_file.read_text()


def test_run_all_on_copy_of_audit_notebook_writes_nothing(environment, missing_id):
    run = opslib.Repair.run(live=True, only="lists")
    environment.remove_row("lists", missing_id)
    notebook = nbformat.read(run.folder.get_notebook_file("repair"), as_version=4)

    with start_kernel() as kernel:  # as in JupyterLab, an error does not stop the later cells
        cells = [execute_cell(kernel, c.source) for c in notebook.cells if c.cell_type == "code"]

    assert get_error(cells[1]).startswith("UsageError: This is an audit record")
    assert environment.get_row("lists", missing_id) is None
