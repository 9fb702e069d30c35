import pandas as pd
import pytest

from opslib.report.elements import Table, View
from tests.support.reports import build_report

LEAKED = {"documents": {"unpublishedOrDeleted": 1}}


def test_report_orders_result_facts_steps_and_cost():
    view = View(Table("Plans", pd.DataFrame({"name": ["Site plan"]})))
    report = build_report("## Findings", view, operator="nightly", parameters={"only": "documents"})

    body = report.read_text().partition("<body")[2]

    parts = ["It ended clean.", "nightly on", "/api/public", "only: documents", "Site plan", "Cost"]
    offsets = [body.index(part) for part in parts]
    assert offsets == sorted(offsets)


def test_report_omits_section_without_output():
    page = build_report(
        "# Job\n\nFill these in.", "## Leaks\n\nRead first.", View("None.")
    ).read_text()

    assert "Fill these in." not in page
    assert "<h2>Leaks</h2>" in page
    assert "Read first." in page


def test_report_of_dry_run_with_leak_is_not_titled_clean():
    page = build_report(parameters={"live": False}, findings=LEAKED).read_text()
    assert '<body class="planned leaking">' in page
    assert "<title>Dry run: reconcile" in page


def test_report_of_failed_live_run_warns_of_writes():
    live, dry = (build_report(status="failed", parameters={"live": live}) for live in (True, False))

    assert "may have been written" in live.read_text()
    assert "wrote nothing" in dry.read_text()


def test_report_with_journal_shows_undo_command_after_header():
    report = build_report(job="repair", parameters={"live": True}, has_journal=True)

    header, _, body = report.read_text().partition("</header>")

    assert "opslib undo" not in header
    assert f"opslib undo {report.parent.name}" in body
    assert "opslib undo" not in build_report(job="repair", parameters={"live": True}).read_text()


@pytest.mark.parametrize(
    ("coverage", "figure", "note"),
    [
        ("skipped", "<b>0</b> Leaks", "Not compared: comments."),
        ("incomplete", "<b>unknown</b> Leaks", "Not read in full: comments."),
    ],
)
def test_report_header_with_coverage_gap_names_kind(coverage, figure, note):
    report = build_report(coverage={"documents": "swept", "comments": coverage}, leaks=0)

    header = report.read_text().partition("</header>")[0]

    assert figure in header
    assert note in header
