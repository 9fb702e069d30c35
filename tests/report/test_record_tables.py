"""A report's tables of records and their values, in headless Chromium."""

import re
from random import Random

import pytest
from playwright.sync_api import expect

from opslib import Reconcile, Repair, Undo
from opslib.report import record_tables
from opslib.runs.result import NextStep
from opslib.runs.tables import DiffRow, FindingRow
from tests.support.reports import build_report

MARKUP = '</script><!--<script>document.title="ran"</script><img src="http://127.0.0.1:1/x">&amp;'
PHONE = {"width": 390, "height": 844}
DRY_RUN = {"job": "repair", "parameters": {"live": False}}


def build_findings(count, *, start=0, finding="staleContent", action="would rewrite", **fields):
    """The ids are random, so that they compress no better than real ones."""
    random = Random(start)
    return [
        FindingRow(
            random.randbytes(12).hex(),
            "documents",
            finding,
            f"Appendix {number}: wildlife and wildlife habitat assessment, volume {number % 7}",
            f"Copper Mine {number % 400} (Track project {number % 400})",
            action=action,
            **fields,
        )
        for number in range(start, start + count)
    ]


def build_renames(findings):
    return [DiffRow(f.kind, f.id, "displayName", f.name, f"{f.name} (draft)") for f in findings]


def open_values(page, search_text):
    """Return the header and the rows of the values of the one record that matches."""
    page.get_by_role("searchbox").fill(search_text)
    toggle = page.locator("#records").get_by_role("button", name="Values")
    expect(toggle).to_have_count(1, timeout=60_000)
    toggle.press("Enter")
    page.locator(".values table").wait_for()
    return [text.split("\t") for text in page.locator(".values tr").all_inner_texts()]


def get_table_titles(report):
    section = report.read_text().partition('id="records"')[2].partition("</section>")[0]
    return re.findall(r'<b>(.*?)</b> <span class="ops-rows">([\d,]+)', section)


@pytest.fixture
def large_plan():
    """The report of a plan that hides 215 leaks, publishes 3 records and shows one author."""
    return build_report(
        lines=[
            *build_findings(
                215, action="would hide", is_leak=True, visibility="stops being public"
            ),
            *build_findings(1, start=300, visibility="shows its author"),
            *build_findings(3, start=400, action="would widen", visibility="becomes public"),
        ],
        leaks=215,
        visibility={"stops being public": 215, "becomes public": 3, "shows its author": 1},
        next_steps=[NextStep(what="Apply it.", command="opslib repair --plan RUN --live")],
        **DRY_RUN,
    )


def test_plan_with_over_200_changes_lists_all_with_published_first(open_page, large_plan):
    page = open_page(large_plan)
    published, authors, hidden = page.locator("#records .ops-part").all()

    expect(published).to_contain_text(re.compile("Become public.*400:.*401:.*402:", re.DOTALL))
    expect(authors).to_contain_text(re.compile("Show their author.*Appendix 300:", re.DOTALL))
    hidden.get_by_role("button", name="Show 200 more rows").click()
    hidden.get_by_role("button", name="Show 10 more rows").click()
    expect(hidden.locator("tbody tr")).to_have_count(215)


def test_plan_on_phone_has_figures_and_next_step_on_first_screen(open_page, large_plan):
    page = open_page(large_plan)
    page.set_viewport_size(PHONE)

    figures = page.locator("header .ops-figures div").all_text_contents()
    assert figures == [
        "3 Become public",
        "1 Show their author",
        "215 Stop being public",
        "215 Leaks now",
    ]
    for text in ("opslib repair --plan RUN --live", "Appendix 400:"):
        expect(page.get_by_text(text)).to_be_in_viewport(ratio=1)
    expect(page.locator(".status")).to_have_css("color", "rgb(47, 106, 158)")
    widths = page.locator("html, table").evaluate_all("all => all.map(e => e.scrollWidth)")
    assert max(widths) <= 390


def test_report_with_50_000_findings_opens_last_record_and_is_under_15_mb(open_page):
    findings = build_findings(50_000)
    report = build_report(lines=findings, diffs=build_renames(findings))
    page, last = open_page(report), findings[-1]

    assert open_values(page, last.id.upper()) == [
        ["field", "DEMI", "expected"],
        ["displayName", f"{last.name} (draft)", last.name],
    ]
    assert page.locator("mark").all_text_contents() == [" (draft)", ""]
    assert report.stat().st_size < 15_000_000


def test_report_with_markup_in_record_displays_and_matches_text(open_page):
    row = FindingRow("a" * 24, "documents", "eagleOnly", MARKUP, MARKUP, MARKUP, MARKUP)
    diff = DiffRow("documents", row.id, MARKUP, MARKUP, f"{MARKUP} old")
    page = open_page(build_report(lines=[*build_findings(3), row], diffs=[diff]))

    assert open_values(page, "document.title")[1] == [MARKUP, f"{MARKUP} old", MARKUP]
    expect(page.locator("[data-label=record]")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0
    assert page.title().startswith("Clean")


def test_report_with_secret_in_value_redacts_it(open_page, monkeypatch):
    monkeypatch.setenv("COSMOS_KEY", 'k3y"with/quote==')
    [row] = build_findings(1)
    diff = DiffRow("documents", row.id, "displayName", 'k3y"with/quote==', "Old")

    page = open_page(build_report(lines=[row], diffs=[diff]))

    assert open_values(page, row.id)[1] == ["displayName", "Old", "***"]


def test_reports_of_jobs_show_masked_values_under_their_headings(environment, open_page):
    key = environment.get_document()["_id"]
    environment.eagle.update_record(key, displayName="Plan B", description="Public summary")
    environment.edit_row("documents", key, displayName="Plan A", description="1 Example Road")

    reconcile = Reconcile.run(id=[key])
    undo = Undo.run(run_id=Repair.run(id=[key], live=True).result.run, allow_widen=True)

    values = open_values(open_page(reconcile.folder.report_file), "plan b")
    assert ["displayName", "Plan A", "Plan B"] in values
    assert ["description", "(14 characters)", "Public summary"] in values
    assert "Field values" not in reconcile.folder.report_file.read_text()
    values = open_values(open_page(undo.folder.report_file), key)
    assert values[0] == ["field", "current", "restored"]
    assert ["displayName", "Plan B", "Plan A"] in values
    assert re.search(r"field +restored +current\n", repr(undo.plan()))


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, [("Leaks", "3"), ("Other findings", "4")]),
        (
            {"live": False},
            [
                ("Stop being public", "1"),
                ("Other writes", "4"),
                ("Leaks that the plan leaves", "2"),
            ],
        ),
    ],
)
def test_report_groups_leaks_by_mode(parameters, expected):
    lines = [
        *build_findings(1, action="would hide", is_leak=True, visibility="stops being public"),
        *build_findings(2, start=10, action="left: it needs a flag", is_leak=True),
        *build_findings(4, start=20),
    ]
    assert get_table_titles(build_report(lines=lines, parameters=parameters)) == expected


def test_report_of_interrupted_run_separates_written_and_unwritten_records():
    hide = {"is_leak": True, "visibility": "stops being public"}
    lines = [
        *build_findings(2, action="done: hide", **hide),
        *build_findings(3, start=10, action="would hide; left: the run stopped", **hide),
    ]

    report = build_report(
        job="repair", parameters={"live": True}, status="interrupted", leaks=3, lines=lines
    )

    assert get_table_titles(report) == [
        ("Leaks that remain", "3"),
        ("Stopped being public", "2"),
        ("Planned, but not written: stop being public", "3"),
    ]


def test_report_over_size_limit_names_csv_files(monkeypatch):
    monkeypatch.setattr(record_tables, "MAX_EMBEDDED_BYTES", 3000)

    page = build_report(lines=build_findings(5000)).read_text()

    match = re.search(r'only the first ([\d,]+) of 5,000 records. <a href="findings.csv">', page)
    assert 0 < int(match[1].replace(",", "")) < 5000
    assert 'only in <a href="diffs.csv">' in page


def test_clean_report_with_thousands_of_hidden_records_is_under_100_kb():
    report = build_report(lines=build_findings(5000, finding="hidden", action=""))

    assert report.stat().st_size < 100_000
    assert "only the first 500 of 5,000 records" in report.read_text()
