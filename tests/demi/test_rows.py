import pytest

from opslib.demi.rows import RowReader
from opslib.model.kinds import COMMENTS, LISTS, PROJECTS
from tests.demi.rows import build_comment, build_create

KEY = "5fba000000000000000000ab"


@pytest.mark.parametrize("eagle_id", [KEY, KEY.upper(), KEY.replace("f", "F")])
def test_read_rows_project_matches_eagle_id_in_any_case(store, eagle_id):
    for row in ({"id": "7", "eagleId": eagle_id}, {"id": "8", "eagleId": None}, {"id": "9"}):
        store.write_batch("projects", row["id"], [build_create(row)])
    rows = RowReader(store).read_rows(PROJECTS, [KEY, "8"])
    assert sorted(row["id"] for row in rows) == ["7", "8"]


def test_read_rows_finds_owned_row_by_eagle_id(store):
    rows = [
        build_comment("owned", sourceSystem="demi", eagleId=KEY),
        build_comment("unrelated", sourceSystem="demi", eagleId=None),
    ]
    store.write_batch("comments", "p", list(map(build_create, rows)))
    assert [row["id"] for row in RowReader(store).read_rows(COMMENTS, [KEY])] == ["owned"]


def test_read_rows_excludes_other_kind_in_shared_container(store):
    store.write_batch("lists", "Organization", [build_create({"id": KEY, "kind": "Organization"})])
    assert list(RowReader(store).read_rows(LISTS, [KEY])) == []


def test_read_rows_finds_owned_row_beside_mirrored_row_with_its_key(store):
    rows = [build_comment(KEY), build_comment("engage-7", sourceSystem="engage", eagleId=KEY)]
    store.write_batch("comments", "p", list(map(build_create, rows)))
    assert {row["id"] for row in RowReader(store).read_rows(COMMENTS, [KEY])} == {KEY, "engage-7"}
