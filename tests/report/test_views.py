import pandas as pd

from opslib.model.comparison import Action, RecordResult
from opslib.model.findings import Finding
from opslib.model.kinds import COMMENTS
from opslib.report.views import FindingsView, PlanView
from opslib.runs.tables import DiffSpool


def build_result(key, **fields):
    return RecordResult(COMMENTS, key, {Finding.STALE: None}, action=Action.REWRITE, **fields)


def test_plan_view_lists_published_records_then_authors_then_hidden_records():
    results = [
        build_result("edited", was_public=True, will_be_public=True),
        build_result("hidden", was_public=True),
        build_result("author", was_public=True, will_be_public=True, reveals_author=True),
        build_result("published", will_be_public=True),
    ]

    view = PlanView(results, [], DiffSpool())

    assert view.visibility_changes[["id", "visibility"]].to_numpy().tolist() == [
        ["published", "becomes public"],
        ["author", "shows its author"],
        ["hidden", "stops being public"],
    ]


def test_findings_view_without_leak_names_skipped_kinds():
    coverage = {"documents": "swept", "lists": "skipped", "comments": "skipped"}

    view = FindingsView([], compared={"documents": 3}, coverage=coverage)

    expected = "No leak was found in 3 compared records. Not compared: lists and comments."
    assert repr(view.leaks) == expected


def test_findings_view_with_incomplete_kind_never_shows_zero():
    coverage = {"documents": "incomplete", "comments": "swept"}

    view = FindingsView(
        [build_result("1")], compared={"documents": 0, "comments": 4}, coverage=coverage
    )

    assert repr(view.leaks) == "Not read in full: documents. There may be more."
    assert view.totals["staleContent"].tolist() == [pd.NA, 1]
    assert view.tables["By kind"].to_numpy().tolist() == [
        ["documents", "incomplete", "", ""],
        ["comments", "swept", 4, 1],
    ]
