import sqlite3
from contextlib import closing

import pytest

from opslib.common.clock import Clock
from opslib.demi.sqlite import SqliteStore
from opslib.demi.store import WriteOperation, open_store
from opslib.errors import StoreError, UsageError
from opslib.settings import MirrorSettings
from tests.demi.rows import (
    build_comment,
    build_create,
    get_sorted_ids,
    read_comments,
    seed_comments,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my mirror.db"


@pytest.fixture
def store(path):
    with closing(SqliteStore.create(path)) as store:
        yield store


def open_mirror(path):
    return closing(open_store(MirrorSettings(cosmos_endpoint=f"sqlite:///{path}"), Clock()))


def test_second_connection_reads_same_rows(store, path):
    seed_comments(store, 1)
    with open_mirror(path) as second, closing(SqliteStore.create(path)) as third:
        assert read_comments(second) == read_comments(third) == {"0": build_comment(0)}


def test_open_missing_file_raises_without_creating_it(path):
    with pytest.raises(UsageError, match="There is no mirror at"):
        open_mirror(path)
    assert not path.exists()


@pytest.mark.parametrize("operation", [open_mirror, SqliteStore.create])
def test_open_foreign_file_raises_without_modifying_it(path, operation):
    path.write_text("Minutes of the meeting\n" * 100)
    with pytest.raises(UsageError, match="not an opslib mirror"):
        operation(path)
    assert path.read_text() == "Minutes of the meeting\n" * 100


@pytest.mark.parametrize("operation", [open_mirror, SqliteStore.create])
def test_open_later_format_raises(store, path, operation):
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(UsageError, match=r"of format 1 \(2\)"):
        operation(path)


def test_scan_concurrent_write_still_applies_filter(store):
    etags = seed_comments(store, 1001)
    scan = store.scan_rows("comments", where=("periodId", ["p"]))
    first = next(scan)
    store.write_batch("comments", "p", [WriteOperation("delete", "1000", etag=etags[-1])])
    store.write_batch("comments", "q", [build_create(build_comment(5000, "q"))])
    assert get_sorted_ids([first, *scan]) == list(range(1000))


def test_write_on_full_disk_raises_and_keeps_stored_rows(store):
    seed_comments(store, 1)
    store._db.execute("PRAGMA max_page_count = 20")
    with pytest.raises(StoreError, match="disk is full"):
        seed_comments(store, 50, "q", text="x" * 10_000)
    assert read_comments(store) == {"0": build_comment(0)}


def test_patch_beyond_size_limit_fails(store):
    [etag] = seed_comments(store, 1, text="x" * 1_500_000)
    [result] = store.write_batch(
        "comments", "p", [WriteOperation("patch", "0", {"more": "x" * 10**6}, etag)]
    )
    assert "2 MB" in result.reason
    assert "more" not in read_comments(store)["0"]


def test_import_rows_keeps_system_fields_and_is_atomic(store):
    row = build_comment(0, _ts=5, _etag='"original"')
    store.import_rows("comments", [row])
    with pytest.raises(StoreError, match="UNIQUE"):
        store.import_rows("comments", [row | {"id": "1"}, row])
    assert list(store.scan_rows("comments", where=("periodId", ["p"]))) == [row]
