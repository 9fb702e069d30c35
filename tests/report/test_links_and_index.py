"""The links between pages, and index.html, in headless Chromium."""

import re
from base64 import b64decode
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from playwright.sync_api import expect

from opslib.runs.result import NextStep
from tests.support.reports import build_report

DRY_RUN = {"live": False}
MARKUP = '</script><!--<script>document.title="ran"</script><img src="http://127.0.0.1:1/x">&amp;'


def build_live_run(job, **fields):
    defaults = {"parameters": {"live": True}, "has_journal": True}
    return build_report(job=job, **defaults | fields).parent.name


def test_report_links_to_index_files_and_related_run(open_page):
    dry_run = build_report(job="repair", parameters={"live": False}, hours_ago=2)
    report = build_report(
        job="repair", parameters={"live": True}, related_runs={"plan": dry_run.parent.name}
    )
    page = open_page(report)

    urls = page.get_by_role("link").evaluate_all("links => links.map(link => link.href)")
    own_files = set(report.parent.iterdir()) - {report}
    expected_paths = {*own_files, dry_run, report.parents[1] / "index.html"}
    assert {Path(unquote(urlsplit(url).path)) for url in urls} == expected_paths

    page.get_by_role("link", name=dry_run.parent.name).click()
    expect(page).to_have_title(re.compile("^Dry run: repair"))
    page.get_by_role("link", name="All runs").click()
    page.get_by_role("row").filter(has=page.locator("td.live")).get_by_role("link").click()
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


def test_index_after_plan_repair_and_undo_links_to_later_runs(open_page):
    reconcile = build_report(hours_ago=5, status="attention").parent.name
    plan = build_report(
        hours_ago=4, job="repair", parameters=DRY_RUN, related_runs={"from_run": reconcile}
    ).parent.name
    repair = build_live_run("repair", hours_ago=3, related_runs={"plan": plan})
    undo = build_live_run("undo", hours_ago=2, related_runs={"undoes": repair})

    page = open_page(Path("runs/index.html"))
    page.set_viewport_size({"width": 390, "height": 844})

    assert page.locator(".later").all_inner_texts() == [
        f"Undone by {undo}",
        f"Applied by {repair}",
        f"Followed by {plan}",
    ]
    statuses = page.locator(".badge").all_inner_texts()
    assert statuses == ["Clean", "Undone", "Dry run", "Needs attention"]
    expect(page.locator("tbody tr").first).to_contain_text("sqlite:////nowhere/demi.db")
    assert page.locator("table").evaluate("table => table.scrollWidth") <= 390
    page.get_by_role("link", name=undo).click()
    expect(page).to_have_title(re.compile("^Clean: undo"))


@pytest.mark.parametrize(
    ("fields", "expected_status"),
    [
        ({"status": "attention"}, "Partly undone"),
        ({"status": "interrupted"}, "Partly undone"),
        ({"parameters": {"live": True, "id": ["a" * 24]}}, "Partly undone"),
        ({"status": "failed", "has_journal": False}, "Clean"),
        ({"parameters": DRY_RUN, "has_journal": False}, "Clean"),
    ],
)
def test_index_after_incomplete_undo_does_not_read_undone(fields, expected_status):
    repair = build_live_run("repair", hours_ago=2)
    build_live_run("undo", related_runs={"undoes": repair}, **fields)

    statuses = re.findall(r'class="badge [^>]*>([^<]*)', Path("runs/index.html").read_text())

    assert statuses[1] == expected_status


def test_report_in_jupyterlab_viewer_links_to_new_tab_with_token(open_page):
    """JupyterLab's viewer shows a copy in a frame, with the file's URL as its base."""
    report = build_report()
    base = '<base href="http://127.0.0.1:1/files/run/report.html?_xsrf=token" target="_self">'
    report.write_text(report.read_text().replace("<head>", f"<head>{base}"))
    Path("viewer.html").write_text(f'<iframe src="{report.absolute().as_uri()}"></iframe>')

    frame = open_page(Path("viewer.html")).frame_locator("iframe")

    for name, path in {
        "All runs": "files/index.html?_xsrf=token",
        "findings.csv": "lab/tree/run/findings.csv",
    }.items():
        link = frame.get_by_role("link", name=name)
        expect(link).to_have_attribute("href", f"http://127.0.0.1:1/{path}")
        expect(link).to_have_attribute("target", "_blank")
