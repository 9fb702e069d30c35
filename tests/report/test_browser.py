"""report.html in headless Chromium."""

import pandas as pd
import pytest

from opslib.report.elements import BarChart, CodeBlock, LineChart, Metrics, Table, Verdict, View
from opslib.runs.result import NextStep
from tests.support.reports import build_report

MARKUP = '<script>document.title="ran"</script><img src="http://127.0.0.1:1/x"> &amp; $x$'
PLANS = pd.DataFrame(
    {
        "name": [MARKUP, *(f"Plan {number}" for number in range(29, 0, -1))],
        "pages": [900, 10_000, 5, *range(20, 47)],
    }
)


@pytest.fixture
def page(open_page):
    """A report with markup in every field that displays source text."""
    drift_counts = pd.Series([0, 4, 2], pd.date_range("2026-01-01", periods=3, tz="UTC"))
    view = View(
        MARKUP,
        CodeBlock(MARKUP),
        Verdict(MARKUP, "clean"),
        Metrics({MARKUP: 3}),
        BarChart(MARKUP, pd.DataFrame({MARKUP: [2]}, index=[MARKUP]), MARKUP),
        LineChart(MARKUP, drift_counts),
        Table("Plans", PLANS, MARKUP),
    )
    report = build_report(
        "## Findings\n\n" + MARKUP,
        view,
        operator=MARKUP,
        parameters={"state": MARKUP},
        summary=[MARKUP],
        next_steps=[NextStep(what=MARKUP, command=MARKUP)],
    )
    return open_page(report)


def get_column_texts(page, number):
    return page.locator(f"tbody tr:visible td:nth-child({number})").all_inner_texts()


def test_report_renders_chart_without_requests(page):
    assert [url for url in page.requested_urls if not url.startswith("data:")] == [page.url]
    assert page.console_messages == []
    assert page.locator("img").evaluate("image => image.naturalWidth") > 0


def test_report_with_script_tag_displays_text(page):
    assert get_column_texts(page, 1)[0] == MARKUP
    assert page.title().startswith("Clean: reconcile")
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 1)


def test_report_omits_cell_source(page):
    assert "some_step" not in page.content()


def test_table_expands_and_sorts_in_both_directions(page):
    assert len(get_column_texts(page, 1)) < 30
    page.get_by_role("button", name="Show 24 more rows").click()

    page.get_by_role("columnheader", name="pages").click()
    assert get_column_texts(page, 2) == ["5", *map(str, range(20, 47)), "900", "10,000"]

    page.get_by_role("columnheader", name="pages").press("Enter")
    assert get_column_texts(page, 2)[:2] == ["10,000", "900"]

    page.get_by_role("columnheader", name="name").click()
    assert get_column_texts(page, 1)[1:] == [f"Plan {number}" for number in range(1, 30)]


def test_table_filters_by_search_text(page):
    page.get_by_role("searchbox").fill("PLAN 11")
    assert get_column_texts(page, 1) == ["Plan 11"]

    page.get_by_role("searchbox").fill("")
    assert len(get_column_texts(page, 1)) == 30


def test_report_fits_narrow_viewport(page):
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
