"""Outcomes in a kernel: a user's own notebook under `opslib run`, and a cell in JupyterLab."""

import os
import stat
from functools import partial
from pathlib import Path

import pytest

from opslib import Repair
from opslib.cli import main
from tests.support.environment import PRIVATE
from tests.support.kernels import execute_cell, get_error, start_kernel
from tests.support.run_output import RunOutput
from tests.support.small_corpus import create_small_environment
from tests.support.stub_job import ROOT
from tests.support.user_notebooks import run_user_notebook

PRIVATE_TEXT = "The text of a comment that Eagle has not published."


@pytest.fixture
def environment(create_environment):
    return create_small_environment(create_environment)


@pytest.fixture
def leaked_document(environment):
    document = environment.get_document()
    environment.eagle.update_record(document["_id"], read=PRIVATE)
    return document


@pytest.fixture
def permissive_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def get_notebook_run():
    [path] = Path("runs").glob("*-notebook-*")
    return RunOutput(path)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def get_cell_text(cell):
    return "\n".join(output.get("data", {}).get("text/plain", "") for output in cell.outputs)


def test_run_with_leak_in_first_of_two_projects_reports_it(
    environment, leaked_document, webhook_posts
):
    project_id, document_id = leaked_document["project"], leaked_document["_id"]
    other_id = next(
        p["_id"] for p in environment.list_published("Project") if p["_id"] != project_id
    )

    exit_code = run_user_notebook(
        "import opslib",
        *(f"opslib.Reconcile.run(project={key!r})" for key in (project_id, other_id)),
    )

    result = get_notebook_run().result
    assert (exit_code, result["leaks"], result["leak_ids"]) == (3, 1, [document_id])
    [alert] = webhook_posts
    assert "LEAK" in alert
    assert document_id in alert


def test_run_that_finds_leak_and_hides_it_exits_0(environment, leaked_document, webhook_posts):
    exit_code = run_user_notebook(
        "import opslib",
        "found = opslib.Reconcile.run()\nassert found.result.leaks == 1",
        "opslib.Repair.run(from_run=found.result.run, hide_unpublished=True, live=True)",
    )

    assert "public" not in environment.get_row("documents", leaked_document["_id"])["read"]
    assert (exit_code, get_notebook_run().result["leaks"], webhook_posts) == (0, 0, [])


@pytest.mark.usefixtures("permissive_umask")
def test_run_of_own_notebook_never_saves_its_output_readable_by_others(environment, monkeypatch):
    comment_id = environment.list_published("Comment")[0]["_id"]
    environment.edit_row("comments", comment_id, comment=PRIVATE_TEXT, read=PRIVATE)
    exposed_paths, private_names, root = [], set(), Path("runs").absolute()

    def check_modes(*_):
        """Each file is flushed before it is renamed, so this also sees the temporary ones."""
        for path in root.rglob("*"):
            if path.is_file() and PRIVATE_TEXT.encode() in path.read_bytes():
                private_names.add(path.name)
                directories = [parent for parent in path.parents if root in parent.parents]
                if get_mode(path) & 0o044 and all(get_mode(d) & 0o011 for d in directories):
                    exposed_paths.append(path)

    monkeypatch.setattr(os, "fsync", check_modes)

    exit_code = run_user_notebook(
        "import opslib", "print(*opslib.read_rows('comments')['comment'])", "1 + 1", "2 + 2"
    )

    run = get_notebook_run()
    assert (exit_code, exposed_paths) == (0, [])
    assert private_names == {"notebook.ipynb", "report.html"}
    # The manifest makes a notebook read-only.
    assert [get_mode(run.path / name) for name in sorted(private_names)] == [0o400, 0o600]
    assert get_mode(run.path / "result.json") == 0o644
    assert main(["runs", "verify"]) == 0

    Path("copy.ipynb").write_text(run.read_text("notebook.ipynb").replace("1 + 1", "3 + 3"))
    assert main(["runs", "attach", "copy.ipynb"]) == 0
    attached_paths = [run.path / "notebook.attached.ipynb", run.path / "report.attached.html"]
    assert [get_mode(path) for path in attached_paths] == [0o400, 0o600]
    assert exposed_paths == []


@pytest.mark.usefixtures("permissive_umask")
def test_job_saves_notebook_and_report_readable_by_staff(environment):
    path = Repair.run().folder.path

    assert [get_mode(path / name) for name in ("repair.ipynb", "report.html")] == [0o444, 0o644]


def test_cells_name_approved_plan_parameters_and_resume_step(environment, leaked_document):
    plan = Repair.run(hide_unpublished=True).result.run
    start_interrupted_repair = (
        f"import sys; sys.path.append({str(ROOT)!r})\n"
        "from tests.support.write_faults import FaultyStore, WriteFault\n"
        "from opslib.common.clock import Clock\n"
        "from opslib.demi.store import open_store\n"
        "from opslib.settings import MirrorSettings\n"
        "store = FaultyStore(open_store(MirrorSettings.load(), Clock()), WriteFault('SIGINT', 0))\n"
        f"run = opslib.Repair.start(plan={plan!r}, live=True, store=store)"
    )

    with start_kernel() as kernel:
        run_cell = partial(execute_cell, kernel)
        preview = run_cell(f"import opslib\nopslib.Repair.run(plan={plan!r})")
        refused = run_cell(f"opslib.Repair.start(plan={plan!r}, hide_unpublished=True)")
        assert get_error(run_cell(start_interrupted_repair)) == ""
        interrupted = run_cell("run.run_remaining_steps()")

    assert f"\nplan = '{plan}'\nlive = True\n" in get_cell_text(preview)
    assert "leave out hide_unpublished" in get_error(refused)
    assert "--" not in get_error(refused)
    assert get_error(interrupted).startswith("KeyboardInterrupt")
    text = get_cell_text(interrupted)
    assert "The run was interrupted. Repaired 1 document." in text
    assert "Next: Run it again" in text
    assert "opslib undo" not in text
