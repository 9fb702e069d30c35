from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from opslib.model.comparison import FieldDiff
from opslib.model.kinds import COMMENTS, DOCUMENTS
from opslib.report.elements import MAX_ROWS, View
from opslib.report.views import FIELD_COUNTS_TITLE, FIELD_VALUES_TITLE, build_diff_elements
from opslib.runs.tables import DiffSpool, iterate_diffs

VALUES = st.text("=-'\",\t\n 01é", max_size=5)
FIELD_DIFFS = st.lists(st.builds(FieldDiff, st.sampled_from("xyz"), VALUES, VALUES), max_size=3)


@given(
    st.lists(st.tuples(st.sampled_from([DOCUMENTS, COMMENTS]), st.sampled_from("123"), FIELD_DIFFS))
)
def test_spool_keeps_latest_diffs_of_each_record(additions):
    spool, latest = DiffSpool(), {}
    for kind, key, field_diffs in additions:
        spool.put_diffs(kind, {key: field_diffs})
        latest[kind.name, key] = field_diffs
    expected = [(*key, d.field, d.eagle, d.demi) for key in sorted(latest) for d in latest[key]]

    spool.write(Path("diffs.csv"))

    assert list(iterate_diffs(Path("diffs.csv"))) == expected
    assert list(spool.frame.itertuples(index=False, name=None)) == expected
    assert list(spool.frame) == ["kind", "id", "field", "eagle", "demi"]


def test_spool_with_lone_surrogate_in_key_writes_valid_file():
    spool = DiffSpool()
    spool.put_diffs(DOCUMENTS, {"1\ud83c": [FieldDiff("headline", "News", "")]})

    spool.write(Path("diffs.csv"))

    assert [row.id for row in iterate_diffs(Path("diffs.csv"))] == ["1 "]


def test_diff_elements_count_every_record_and_sample_every_field():
    spool = DiffSpool()
    for number in range(1000):
        spool.put_diffs(DOCUMENTS, {f"{number:04}": [FieldDiff("type", "Order", "Letter")]})
    spool.put_diffs(DOCUMENTS, {"9999": [FieldDiff("milestone", "Review", "")]})
    spool.put_diffs(COMMENTS, {"1": [FieldDiff("commentId", "1", "2")]})

    tables = View(*build_diff_elements(spool, [DOCUMENTS])).tables

    counts = tables[FIELD_COUNTS_TITLE].to_numpy().tolist()
    assert counts == [["documents", "type", 1000], ["documents", "milestone", 1]]
    assert len(tables[FIELD_VALUES_TITLE]) == MAX_ROWS
    assert set(tables[FIELD_VALUES_TITLE]["field"]) == {"type", "milestone"}
    assert build_diff_elements(spool, keys={"absent"}) == []
