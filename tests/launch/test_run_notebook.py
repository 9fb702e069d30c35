"""`opslib run`: a notebook of the user's own."""

from pathlib import Path

import nbformat
import pytest

from opslib.cli import main
from opslib.launch.notebooks import parse_notebook_parameters
from opslib.runs.listing import list_stored_runs
from tests.support.environment import PRIVATE
from tests.support.stub_job import STUB_IMPORT, write_cells

pytestmark = pytest.mark.usefixtures("stub_notebook")


def run_cells(*sources, arguments=()):
    """Return the exit code, the notebook's run, and its jobs' runs in their order."""
    path = write_cells(Path("own.ipynb"), "ticket = None\napi_token = None", STUB_IMPORT, *sources)
    exit_code = main(["run", str(path), *arguments])
    parent, *children = reversed(list_stored_runs(Path("runs")))
    return exit_code, parent, children


def test_run_with_several_jobs_exits_with_most_severe_code(webhook_posts, capfd):
    Path("team_helpers.py").write_text("def shout(text): return text.upper()")

    exit_code, parent, children = run_cells(
        "first = StubJob.start(act='drift', reason=ticket)\nfirst.compare_rows()",
        "first.write_rows()\nfirst.finish()",
        "StubJob.run(live=True).write_rows()",
        "from team_helpers import shout\nprint(shout(ticket), api_token)",
        arguments=["-p", "ticket", "ops-7", "-p", "api_token", "planted-token"],
    )

    assert exit_code == 3
    assert [child.result.exit_code for child in children] == [3, 0]
    assert parent.result.child_runs == [child.name for child in children]
    assert parent.result.is_live
    assert children[0].result.parameters["reason"] == "ops-7"
    report = parent.directory.report_file.read_text()
    assert all(f'href="../{child.name}/report.html"' in report for child in children)
    assert all(text in report for text in ("Site plan", "OPS-7"))
    assert capfd.readouterr().out.endswith(f"\n{parent.directory.path.absolute()}\n")
    assert len(webhook_posts) == 1
    assert main(["runs", "verify"]) == 0
    assert "3 verified" in capfd.readouterr().out
    assert not any("planted" in path.read_text() for path in Path("runs").rglob("*.*"))


@pytest.mark.parametrize(
    ("source", "expected_exit_code", "expected_statuses"),
    [
        ("1 + 1", 0, []),
        ("StubJob.run(act='drift')\nStubJob.run(act='refuse')", 1, ["attention", "failed"]),
        ("StubJob.run(act='drift')\nStubJob.run(lvie=True)", 2, ["attention", "failed"]),
        ("StubJob.run()\nundefined_name", 1, ["clean"]),
        ("StubJob.start()", 1, ["failed"]),
    ],
)
def test_run_reports_failure_once(source, expected_exit_code, expected_statuses, webhook_posts):
    exit_code, _, children = run_cells(source)

    assert exit_code == expected_exit_code
    assert [child.status for child in children] == expected_statuses
    assert len(webhook_posts) == min(expected_exit_code, 1)


@pytest.mark.parametrize(
    ("default", "text", "expected"),
    [
        ("False", "false", False),
        ("False", "YES", True),
        ("10", "25", 25),
        ("''", "007", "007"),
        ("[]", "a, b", ["a", "b"]),
        ("[]", "[1, 2]", [1, 2]),
        ("None", "False", False),
        ("None", "351", 351),
        ("None", "58851197e123456789012345", "58851197e123456789012345"),
        ("None", "001111111111111111111111", "001111111111111111111111"),
    ],
)
def test_parameter_is_converted_to_type_of_default(default, text, expected):
    notebook = nbformat.read(write_cells(Path("own.ipynb"), f"%time\nvalue: object = {default}"), 4)

    [value] = parse_notebook_parameters(notebook, [("value", text)]).values()

    assert (value, type(value)) == (expected, type(expected))


def test_takedown_hides_only_given_record(environment):
    target, other = (record["_id"] for record in environment.list_published("Comment")[-2:])
    for record_id in (target, other):
        environment.eagle.update_record(record_id, read=PRIVATE)
    arguments = ["run", "takedown", "-p", "record_id", target, "-p", "ticket", "OPS-123"]
    snapshot = environment.take_snapshot()

    assert main(arguments) == 3
    assert environment.take_snapshot() == snapshot

    assert main([*arguments, "-p", "live", "true"]) == 0

    assert "public" not in environment.get_row("comments", target)["read"]
    assert "public" in environment.get_row("comments", other)["read"]
    takedown = list_stored_runs(Path("runs"), job="takedown")[0]
    assert (takedown.result.exit_code, takedown.result.parameters["reason"]) == (0, "OPS-123")
