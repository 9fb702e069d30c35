import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opslib import UsageError
from opslib.model.kinds import COMMENTS, PROJECTS
from opslib.runs.ids_file import read_ids
from opslib.runs.tables import FindingRow, create_findings_frame, write_findings

A, B, C = "5fba000000000000000000a1", "5fba000000000000000000b2", "5fba000000000000000000c3"
FILE = Path("ids.csv")


def read_content(text, kind=COMMENTS):
    FILE.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_ids(FILE, kind)


@pytest.mark.parametrize(
    "text",
    [
        f"{B}\n{A}\n{A}",
        f"\ufeff{A.upper()}\r\n\r\n  {B}\t\r\n",
        f"{A}\r{B}\r",
        f"\"{A}\"\n'{B}'",
        f"_id\n{A}\n{B}",
        f"Title,Record,Pages\nPlan,{A},12\nMap,{B},3",
        f"Comment IDs\n{A}\n{B}",
        f"# lost on Tuesday\n{A}  # the first\n{B}",
        f"ObjectId(\"{A}\"),\nnew ObjectId('{B}')",
        f'{{"_id":{{"$oid":"{A}"}}}}\n{{ _id: ObjectId("{B}") }}',
        f"Drift in March\n\nid;kind;name\n{A};comments;x\n;;\n{C};documents;y\n{B};comment;z",
        f'sep=,\nid,kind\n="{A}",comments\n\'{B},comments',
        f"id\tname\n{A}\tRésumé\n{B}\tx".encode("cp1252"),
    ],
)
def test_read_ids_any_notation_returns_same_ids(text):
    assert read_content(text) == [A, B]


def test_read_ids_findings_csv_returns_id_column_of_kind():
    lines = [
        FindingRow(A, "comments", "unpublishedOrDeleted", parent=C, detail=f'a, "b"\n{C}'),
        FindingRow(B, "projects", "aclMismatch", name="=Mine"),
        FindingRow("382", "projects", "trackOnly"),
    ]
    write_findings(FILE, create_findings_frame(lines))
    assert (read_ids(FILE, COMMENTS), read_ids(FILE, PROJECTS)) == ([A], [B])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{A}\n\n{B[:-1]}\n", "line 3: .* is not one id"),
        (f"{A[:-1]}\n{B}", "line 1: .* is not one id"),
        (f"{A}{B}", "line 1: .* is not one id"),
        (f"id,kind\n{A},comments\n6.5E+23,comments", "line 3: .*a spreadsheet turned"),
        (f"id,kind\n{A},comments\n,comments", "line 3: the id is missing"),
        (f"id,kind\n{A},coments", "line 2: its kind"),
        (f'id,name\n{A},"open\n{B},x', "not CSV"),
        (f"id,kind\n{A},documents", "has no comment ids"),
        ("\n", "has no comment ids"),
        (f"Period ID,Project ID\n{A},{B}", "several columns of ids .'Period ID', 'Project ID'"),
        (f"period,_id\n{A},{B}", "several columns of ids .'period', '_id'"),
        (f"{A}, {B},", "several columns of ids .'column 1', 'column 2'"),
        (f"{A} {B}", "line 1: .* it has 2 ids"),
        ("Title,Pages\nPlan,12", "no column of ids .'Title', 'Pages'"),
        (A.encode("utf-16"), "not UTF-8"),
    ],
)
def test_read_ids_invalid_file_raises_with_cause(text, message):
    with pytest.raises(UsageError, match=message):
        read_content(text)


def test_read_ids_without_kind_returns_actionable_findings_of_every_kind():
    rows = [
        FindingRow(A, "comments", "unpublishedOrDeleted"),
        FindingRow(B, "documents", "hidden"),
        FindingRow("382", "projects", "aclMismatch"),
        FindingRow("383", "projects", "trackOnly"),
    ]
    write_findings(FILE, create_findings_frame(rows))
    assert read_ids(FILE, None) == ["382", A]


def test_read_ids_without_kind_rejects_several_id_columns():
    assert read_content(f"Period ID\n{A}\n382", None) == ["382", A]
    with pytest.raises(UsageError, match="several columns of ids"):
        read_content(f"Period ID,Comment ID\n{A},{B}", None)


FRAGMENTS = st.sampled_from([A, B.upper(), "id", "kind", "Comment ID", "comments", *'\n\r,;\t|"#'])


@settings(max_examples=300)
@given(st.lists(FRAGMENTS | st.text(max_size=8), max_size=20).map("".join) | st.binary())
def test_read_ids_arbitrary_content_returns_ids_from_it_or_raises_usage_error(content):
    data = content if isinstance(content, bytes) else content.encode()
    try:
        ids = read_content(data)
    except UsageError as error:
        assert str(FILE) in str(error)  # noqa: PT017
    else:
        assert ids == sorted(set(ids)) != []
        assert all(
            re.fullmatch("[0-9a-f]{24}|[0-9]{1,9}", key) and key.encode() in data.lower()
            for key in ids
        )
