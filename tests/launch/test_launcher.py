import hashlib
import json
import re
from pathlib import Path

import nbformat
import pytest
from markdown_it import MarkdownIt
from papermill import PapermillExecutionError, execute_notebook

from opslib.cli import main
from opslib.cli.console import format_summary
from opslib.launch.launcher import launch_job
from opslib.runs.manifest import verify_run
from opslib.runs.result import NextStep
from tests.support.processes import get_only_run
from tests.support.stored_runs import create_stored_run
from tests.support.stub_job import ROW_TEXT, write_notebook


def read_saved_notebook(directory):
    notebook = nbformat.read(directory.path / "stub.ipynb", as_version=4)
    nbformat.validate(notebook)
    return notebook


def get_cell_statuses(notebook):
    cells = (cell for cell in notebook.cells if cell.cell_type == "code")
    return [cell.metadata.papermill.status for cell in cells if "papermill" in cell.metadata]


def test_launch_of_clean_run_saves_complete_record(stub_notebook, capfd):
    directory = launch_job("stub", {"live": "false"}, notebook=stub_notebook)

    assert re.fullmatch(r"\d{8}T\d{6}Z-stub-[0-9a-f]{6}", directory.path.name)
    assert {path.name for path in Path("runs").iterdir()} == {directory.path.name, "index.html"}
    assert {path.name for path in directory.path.iterdir()} == {
        *("stub.ipynb", "result.json", "findings.csv", "diffs.csv", "report.html", "manifest.json")
    }
    result = json.loads(directory.result_file.read_text())
    assert (result["format"], result["status"], result["exit_code"]) == (1, "clean", 0)
    assert result["parameters"]["live"] is False
    notebook = read_saved_notebook(directory)
    assert set(get_cell_statuses(notebook)) == {"completed"}
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output.name for output in outputs if output.output_type == "stream"] == ["stdout"]
    assert capfd.readouterr() == ("", "[stub] comparing\n")
    assert verify_run(directory).integrity == "verified"
    digest = hashlib.sha256(directory.manifest_file.read_bytes()).hexdigest()
    assert format_summary(directory).splitlines() == [
        *(
            "No row drifted.",
            "[stub] live=False",
            f"Manifest SHA-256: {digest}",
            str(directory.path),
        )
    ]


def test_audit_notebook_describes_run_and_cannot_be_rerun(stub_notebook, monkeypatch):
    monkeypatch.setenv("OPSLIB_OPERATOR", "on-call")
    reason = "OPS-1 <img src=x> [a](b) $x$"
    directory = launch_job("stub", {"live": True, "reason": reason}, notebook=stub_notebook)
    result, path = directory.read_result(), directory.path / "stub.ipynb"

    header = MarkdownIt().render(read_saved_notebook(directory).cells[0].source)

    expected = ["No row drifted.", f"on-call on {result.host}", result.opslib_version]
    expected += ["live: yes", "act: nothing", "OPS-1 &lt;img src=x&gt; [a](b) &#36;x&#36;"]
    assert [text for text in expected if text not in header] == []
    assert path.stat().st_mode & 0o222 == 0
    with pytest.raises(PapermillExecutionError, match="audit record"):
        execute_notebook(path, "out.ipynb")
    assert main(["run", str(path)]) == 2
    assert get_only_run() == directory.path


def test_launch_with_drift_exits_3_without_cell_error(stub_notebook, webhook_posts):
    directory = launch_job("stub", {"act": "drift"}, notebook=stub_notebook)

    assert directory.read_result().exit_code == 3
    assert set(get_cell_statuses(read_saved_notebook(directory))) == {"completed"}
    assert len(webhook_posts) == 1


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        ("refuse", "Eagle sent half a page."),
        ("crash", "KeyError in write_rows"),
        ("die", "signal 9"),
    ],
)
def test_launch_of_failing_run_saves_failed_record(stub_notebook, webhook_posts, act, cause):
    directory = launch_job("stub", {"act": act}, notebook=stub_notebook)

    result, notebook = directory.read_result(), read_saved_notebook(directory)
    assert (result.status, result.exit_code) == ("failed", 1)
    assert cause in result.verdict
    assert "This run failed" in notebook.cells[0].source
    assert get_cell_statuses(notebook)[-3:] == ["completed", "failed", "pending"]
    report = directory.report_file.read_text()
    assert cause in report.partition("</h1>")[0]
    assert "The end" not in report
    assert all(ROW_TEXT not in path.read_text() for path in directory.path.iterdir())
    assert len(webhook_posts) == 1


def test_launch_without_finish_fails(stub_notebook):
    write_notebook(stub_notebook, last="import sys\nsys.exit(0)")

    result = launch_job("stub", {}, notebook=stub_notebook).read_result()

    assert (result.status, result.exit_code) == ("failed", 1)


def test_launch_with_error_outside_steps_withholds_message(stub_notebook):
    write_notebook(stub_notebook, last="from tests.support.stub_job import ROW_TEXT\n{}[ROW_TEXT]")

    directory = launch_job("stub", {}, notebook=stub_notebook)

    assert "KeyError" in directory.read_result().verdict
    assert all(ROW_TEXT not in path.read_text() for path in directory.path.iterdir())


@pytest.mark.cold_kernel
def test_launch_ignores_working_directory_and_user_configuration(stub_notebook, monkeypatch):
    Path("pandas.py").write_text("raise SystemExit")
    Path("startup.py").write_text("import os; os._exit(9)")
    spec = Path("jupyter/kernels/python3/kernel.json")
    spec.parent.mkdir(parents=True)
    spec.write_text(json.dumps({"argv": ["false"], "language": "python", "display_name": "x"}))
    monkeypatch.setenv("JUPYTER_PATH", str(Path("jupyter").absolute()))
    monkeypatch.setenv("PYTHONSTARTUP", str(Path("startup.py").absolute()))

    assert launch_job("stub", {}, notebook=stub_notebook).read_result().status == "clean"


def test_format_summary_of_large_result_fits_4_kb_with_complete_commands():
    command = "opslib repush --ids-file " + "é" * 100
    directory, _ = create_stored_run(
        summary=["[reconcile] drift=9", *["é" * 100] * 50],
        causes=["é" * 100] * 50,
        next_steps=[NextStep(what="Push these.", command=command)] * 50,
    )

    text = format_summary(directory)

    assert len(text.encode()) < 3200
    assert "\n[reconcile] drift=9\n" in text
    assert text.count("opslib repush") == text.count(command) > 0
    assert f"and {50 - text.count(command)} more in report.html" in text
    assert text.endswith(str(directory.path))
