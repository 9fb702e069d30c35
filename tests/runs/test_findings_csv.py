import csv
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opslib.errors import OpsError
from opslib.runs.tables import (
    FindingRow,
    create_findings_frame,
    iterate_findings,
    read_findings,
    write_findings,
)

PATH = Path("findings.csv")
NAMES = st.text("=+-@'\",; \t\nNA1é", max_size=8) | st.text(
    st.characters(exclude_categories=["Cs", "Cc"]), max_size=20
)


def save_and_read_names(names):
    write_findings(
        PATH, create_findings_frame(FindingRow("1", "documents", "eagleOnly", n) for n in names)
    )
    with PATH.open(encoding="utf-8-sig", newline="") as file:
        return [row["name"] for row in csv.DictReader(file)]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "  =1+1", "\t=1"])
def test_write_findings_with_formula_prefixes_apostrophe(name):
    assert save_and_read_names([name]) == ["'" + name]


def test_write_findings_with_ordinary_name_keeps_it():
    names = ["Site C, phase 2", 'The "east" bank', "Tŝilhqot'in", "a=b", "NA"]
    assert save_and_read_names(names) == names
    assert PATH.read_bytes().startswith(b"\xef\xbb\xbfid,kind,finding,")


@given(st.lists(NAMES, max_size=5))
def test_findings_round_trip_preserves_any_name(names):
    assert not any(name.lstrip().startswith(tuple("=+-@")) for name in save_and_read_names(names))
    assert list(read_findings(PATH)["name"]) == names


def test_write_findings_with_lone_surrogate_or_control_character_replaces_it():
    names = ["Plan \ud83d", "\r=1", "a\0b\x1b[2J"]
    assert save_and_read_names(names) == ["Plan  ", "' =1", "a b [2J"]


@given(st.lists(st.tuples(st.sampled_from("ABC"), st.text('AB,"\n', max_size=6)), max_size=8))
def test_iterate_findings_by_id_matches_filtered_rows(pairs):
    rows = [FindingRow(record_id, "documents", "eagleOnly", name) for record_id, name in pairs]
    write_findings(PATH, create_findings_frame(rows))

    assert list(iterate_findings(PATH, record_ids={"A"})) == [r for r in rows if r.id == "A"]


def test_read_findings_with_seven_columns_derives_leak_flag():
    PATH.write_text(
        "\ufeffid,kind,finding,name,parent,detail,action\r\n"
        "1,documents,unpublishedOrDeleted,Plan,,,\r\n"
        "2,documents,eagleOnly,Map,,,would create\r\n"
    )

    frame = read_findings(PATH)

    assert list(frame[frame["is_leak"]]["id"]) == ["1"]
    assert list(frame["action"]) == ["", "would create"]


@pytest.mark.parametrize(
    "text", ["", "id,kind\n", "id,kind,finding\n1,docu", 'id,kind,finding\n"1']
)
def test_iterate_findings_with_truncated_file_raises(text):
    PATH.write_text(text)

    with pytest.raises(OpsError, match="is corrupt"):
        list(iterate_findings(PATH))
