from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opslib.jobs.reconcile import build_history_view
from opslib.report.elements import LineChart, Metrics
from opslib.runs.open_findings import compare_with_history
from opslib.runs.tables import FindingRow, create_findings_frame
from tests.support.stored_runs import SYSTEMS, create_stored_run

FULL_COVERAGE = {"documents": "swept", "comments": "swept"}


def build_rows(*ids, kind="documents", finding="eagleOnly"):
    return [FindingRow(row_id, kind, finding, f"Row {row_id}") for row_id in ids]


def run_history(days_ago, lines, **fields):
    directory, result = create_stored_run(hours_ago=24 * days_ago, lines=lines, **fields)
    history = compare_with_history(directory, result, create_findings_frame(lines))
    history.open_findings.write(directory)
    return build_history_view(history, result, result.drift)


def format_date(days_ago):
    return f"{datetime.now(UTC) - timedelta(days=days_ago):%Y-%m-%d}"


def list_ids(view, title):
    return list(view.tables[title]["id"]) if title in view.tables else []


def get_since_dates(view):
    table = view.tables.get("Still open")
    return {} if table is None else dict(zip(table["id"], table["since"], strict=True))


def test_first_run_has_no_baseline():
    assert "no earlier run" in repr(run_history(0, build_rows("a")))


def test_findings_are_new_still_open_or_resolved():
    run_history(3, build_rows("a", "b"))
    run_history(2, build_rows("a", "b", "c"))

    view = run_history(0, build_rows("a", "c", "d") + build_rows("e", finding="hidden"))

    assert (list_ids(view, "New"), list_ids(view, "Resolved")) == (["d"], ["b"])
    assert get_since_dates(view) == {"a": format_date(3), "c": format_date(2)}
    (chart,) = [part for part in view.parts if isinstance(part, LineChart)]
    assert list(chart.series)[:2] == [2, 3]


def test_leaks_are_listed_first():
    run_history(1, [])
    view = run_history(0, build_rows("a") + build_rows("z", finding="unpublishedOrDeleted"))
    assert list_ids(view, "New") == ["z", "a"]


@pytest.mark.parametrize(
    "other",
    [
        {"status": "failed"},
        {"parameters": {"only": "documents"}},
        {"parameters": {"project": "351"}},
        {"environment": SYSTEMS | {"mirror": "sqlite:////sandbox.db"}},
    ],
    ids=str,
)
def test_run_that_is_not_comparable_resolves_nothing(other):
    run_history(2, build_rows("a"))
    run_history(1, [], **other)

    assert get_since_dates(run_history(0, build_rows("a"))) == {"a": format_date(2)}


def test_comments_are_compared_with_last_run_that_scanned_them():
    run_history(7, build_rows("a", "b", kind="comments"), coverage=FULL_COVERAGE)
    nightly = run_history(1, [])

    weekly = run_history(0, build_rows("a", "c", kind="comments"), coverage=FULL_COVERAGE)

    assert list_ids(nightly, "Resolved") == []
    assert (list_ids(weekly, "New"), list_ids(weekly, "Resolved")) == (["c"], ["b"])
    assert get_since_dates(weekly) == {"a": format_date(7)}


def test_incomplete_kind_resolves_nothing_and_is_not_plotted():
    run_history(1, build_rows("a", kind="comments"), coverage=FULL_COVERAGE)

    view = run_history(0, [], coverage=FULL_COVERAGE | {"comments": "incomplete"})

    assert list_ids(view, "Resolved") == []
    assert [list(part.series) for part in view.parts if isinstance(part, LineChart)] == [[]]


def test_run_without_findings_file_is_skipped():
    run_history(2, build_rows("a"))
    directory, _ = create_stored_run(hours_ago=24)
    directory.findings_file.unlink()

    assert get_since_dates(run_history(0, build_rows("a"))) == {"a": format_date(2)}


@settings(max_examples=20)
@given(st.lists(st.sets(st.sampled_from("abc")), min_size=2, max_size=5))
def test_since_date_is_start_of_consecutive_runs(tmp_path_factory, nights):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPSLIB_RUNS", str(tmp_path_factory.mktemp("runs")))
        for days_ago in reversed(range(len(nights))):
            view = run_history(days_ago, build_rows(*sorted(nights[days_ago])))

    run_counts = {row: [row in found for found in [*nights, ()]].index(False) for row in nights[0]}
    assert get_since_dates(view) == {
        row: format_date(length - 1) for row, length in run_counts.items() if length > 1
    }
    assert {*list_ids(view, "New")} == nights[0] - nights[1]
    assert {*list_ids(view, "Resolved")} == nights[1] - nights[0]


def test_record_with_two_findings_is_counted_once():
    run_history(
        1, build_rows("a", finding="misfiledParent") + build_rows("a", finding="aclMismatch")
    )

    [metrics] = [part for part in run_history(0, []).parts if isinstance(part, Metrics)]

    assert metrics.numbers == {"New": 0, "Still open": 0, "Resolved": 1}


def test_chart_omits_runs_that_compared_other_kinds():
    run_history(3, build_rows("a"))
    run_history(2, build_rows("a", "b", "c", kind="comments"), coverage=FULL_COVERAGE)

    view = run_history(0, build_rows("a", "b"))

    assert [list(part.series) for part in view.parts if isinstance(part, LineChart)] == [[1, 2]]
