"""The search over every finding, the links between pages, and index.html, in headless Chromium."""

import re
from base64 import b64decode
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from playwright.sync_api import expect

from opslib.report import html
from opslib.runs.result import NextStep
from opslib.runs.tables import FindingRow
from tests.support.reports import build_report

MARKUP = '</script><!--<script>document.title="ran"</script><img src="http://127.0.0.1:1/x">&amp;'


def build_findings(count):
    return [
        FindingRow(
            f"{number:024x}",
            "documents",
            "staleContent",
            f"Appendix {number}: wildlife and wildlife habitat assessment, volume {number % 7}",
            f"Copper Mine {number % 400} (Track project {number % 400})",
            "differs in displayName",
            "would rewrite",
        )
        for number in range(count)
    ]


@pytest.mark.parametrize(("count", "number"), [(270, 240), (50_000, 49_999)])
def test_search_finds_finding_beyond_first_table_rows(open_page, count, number):
    report = build_report(lines=build_findings(count))
    page = open_page(report)
    rows = page.locator("#findings-table tbody tr")

    page.get_by_role("searchbox").fill(f"{number:024X}")

    expect(rows).to_have_count(1, timeout=60_000)
    expect(rows).to_contain_text(f"Appendix {number}:")
    assert report.stat().st_size < 10_000_000
    assert "covers only" not in page.locator("#findings p.ops-note").inner_text()


def test_search_displays_and_matches_markup_as_text(open_page):
    rows = [*build_findings(3), FindingRow("a" * 24, "documents", "eagleOnly", MARKUP, MARKUP)]
    page = open_page(build_report(lines=rows))

    page.get_by_role("searchbox").fill("document.title")

    expect(page.locator("#findings-table tbody tr")).to_have_count(1)
    expect(page.locator("#findings-table tbody tr")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0
    assert page.title().startswith("Clean")


@pytest.mark.parametrize("limit", [("MAX_EMBEDDED_FINDINGS", 20), ("MAX_EMBEDDED_BYTES", 3000)])
def test_report_over_limit_names_findings_csv(limit, monkeypatch):
    monkeypatch.setattr(html, *limit)

    page = build_report(lines=build_findings(100)).read_text()

    match = re.search(r'only the first (\d+) of 100 findings. <a href="findings.csv">', page)
    assert 0 < int(match[1]) <= 20


def test_report_links_to_index_files_and_related_run(open_page):
    dry_run = build_report(job="repair", parameters={"live": False}, hours_ago=2)
    report = build_report(
        job="repair", parameters={"live": True}, related_runs={"plan": dry_run.parent.name}
    )
    page = open_page(report)

    urls = page.get_by_role("link").evaluate_all("links => links.map(link => link.href)")
    own_files = set(report.parent.iterdir())
    expected_paths = {*own_files, dry_run, report.parents[1] / "index.html"}
    assert {Path(unquote(urlsplit(url).path)) for url in urls} == expected_paths

    page.get_by_role("link", name=dry_run.parent.name).click()
    expect(page).to_have_title(re.compile("^Dry run: repair"))
    page.get_by_role("link", name="All runs").click()
    page.get_by_role("row").filter(has_text="live").get_by_role("link").click()
    expect(page).to_have_url(report.as_uri())


def test_index_charts_each_scope_separately_and_marks_live_runs(open_page):
    for hours_ago, comments in ((50, "swept"), (40, "skipped"), (30, "skipped"), (20, "swept")):
        build_report(hours_ago=hours_ago, coverage={"documents": "swept", "comments": comments})
    build_report(hours_ago=15, whole=False, parameters={"project": "12"}, drift=500)
    build_report(hours_ago=45, job="repair", parameters={"live": True, "reason": MARKUP})
    build_report(hours_ago=10, job="repair", parameters={"live": False}, operator=MARKUP)

    page = open_page(Path("runs/index.html"))

    sources = [image.get_attribute("src") for image in page.locator("img").all()]
    charts = [b64decode(source.partition(",")[2]).decode() for source in sources]
    assert [(svg.count("<circle"), svg.count('"marker"')) for svg in charts] == [(2, 1), (2, 0)]
    assert page.locator("img").first.evaluate("image => image.naturalWidth") > 0
    assert page.locator(".badge").all_inner_texts() == ["Dry run", *["Clean"] * 6]
    assert page.locator("td.live").count() == 1
    page.get_by_role("searchbox").fill("repair")
    assert page.locator("tbody tr:visible").count() == 2


def test_report_does_not_number_alternative_steps(open_page):
    steps = [NextStep(what="Repair."), NextStep(what="Repush.", is_alternative=True)]

    page = open_page(build_report(next_steps=steps))

    assert page.locator("ul.steps li").all_inner_texts() == ["Repair.", "Or: Repush."]
