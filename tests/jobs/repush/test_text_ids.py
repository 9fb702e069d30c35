"""An import can leave a record's `_id` in MongoDB as text."""

from pathlib import Path

import pytest

from tests.support.fake_gateway import build_comments, make_id, make_ids


@pytest.fixture(autouse=True)
def insert_comments(epic):
    """Comments 1 and 3 have text ids, and 3's is in upper case. 2 and 4 have ObjectIds."""
    comments = build_comments(4)
    comments[0]["_id"], comments[2]["_id"] = make_id(1), make_id(3).upper()
    epic.insert_many(comments)


def list_pushed_ids(gateway):
    return sorted(map(str.lower, gateway.ids))


def test_repush_text_ids_are_selected(gateway, run_repush):
    result = run_repush().result

    assert (result.exit_code, list_pushed_ids(gateway)) == (0, make_ids(1, 2, 3, 4))


def test_repush_ids_file_names_text_ids_pushes_them(gateway, run_repush):
    Path("ids.txt").write_text("\n".join(make_ids(1, 2, 3)))

    result = run_repush(ids_file="ids.txt").result

    assert (result.exit_code, list_pushed_ids(gateway)) == (0, make_ids(1, 2, 3))


def test_repush_resumed_across_id_types_pushes_each_record_once(gateway, run_repush):
    for limit in (1, 2, None):
        run_repush(state="state.json", limit=limit)

    assert list_pushed_ids(gateway) == make_ids(1, 2, 3, 4)
