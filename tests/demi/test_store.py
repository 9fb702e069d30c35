"""The Store contract: on SQLite, and through the real Cosmos SDK with and without the gateway."""

import math
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from opslib.demi.store import WriteOperation
from opslib.errors import UsageError
from opslib.model.values import ABSENT
from tests.demi.rows import (
    build_comment,
    build_create,
    get_sorted_ids,
    get_statuses,
    read_comments,
    seed_comments,
)
from tests.support.servers.cosmos import CONTAINERS


def test_get_rows_returns_written_row_with_etag_and_timestamp(store):
    row = build_comment(
        "a", text="Nisg̱a\u2019a 🐟 \"'\\\n", nested={"list": [1, 2.5, None, False, {}]}
    )
    [result] = store.write_batch("comments", "p", [build_create(row)])
    [actual] = store.get_rows("comments", ["a"])
    assert isinstance(actual.pop("_ts"), int)
    assert actual == row | {"_etag": result.etag}


def test_write_batch_applies_replace_patch_and_delete(store):
    etags = seed_comments(store, 3, old=1)
    writes = [
        WriteOperation("replace", "0", build_comment(0, new=2), etags[0]),
        WriteOperation("patch", "1", {"new": 2, "nothing": None}, etags[1]),
        WriteOperation("delete", "2", etag=etags[2]),
    ]
    assert get_statuses(store.write_batch("comments", "p", writes)) == ["done"] * 3
    assert read_comments(store) == {
        "0": build_comment(0, new=2),
        "1": build_comment(1, old=1, new=2, nothing=None),
    }


def test_replace_with_row_as_read_assigns_new_etag(store):
    seed_comments(store, 1)
    [row] = store.get_rows("comments", ["0"])
    [result] = store.write_batch(
        "comments", "p", [WriteOperation("replace", "0", row, row["_etag"])]
    )
    assert store.get_rows("comments", ["0"])[0]["_etag"] == result.etag != row["_etag"]


def build_guarded_writes(etag):
    return [
        WriteOperation("replace", "0", build_comment(0, by="us"), etag),
        WriteOperation("patch", "0", {"by": "us"}, etag),
        WriteOperation("delete", "0", etag=etag),
    ]


def test_write_with_stale_etag_always_conflicts(store):
    [etag] = seed_comments(store, 1)
    store.write_batch("comments", "p", [WriteOperation("patch", "0", {"by": "push"}, etag)])
    writes = [build_create(build_comment(0, by="us")), *build_guarded_writes(etag)]
    for _ in range(2):
        assert get_statuses(store.write_batch("comments", "p", writes)) == ["conflict"] * 4
    assert read_comments(store) == {"0": build_comment(0, by="push")}


def test_write_to_deleted_row_conflicts(store):
    [etag] = seed_comments(store, 1)
    store.write_batch("comments", "p", [WriteOperation("delete", "0", etag=etag)])
    assert (
        get_statuses(store.write_batch("comments", "p", build_guarded_writes(etag)))
        == ["conflict"] * 3
    )
    assert read_comments(store) == {}


def test_concurrent_writes_with_one_etag_commit_exactly_once(store):
    [etag] = seed_comments(store, 1)

    def patch_row(writer):
        return store.write_batch(
            "comments", "p", [WriteOperation("patch", "0", {"by": writer}, etag)]
        )[0].status

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(patch_row, range(8)))
    assert sorted(results) == ["conflict"] * 7 + ["done"]
    assert read_comments(store)["0"]["by"] == results.index("done")


@pytest.mark.parametrize(
    "arguments",
    [
        ("create", "a", {"id": "a"}, "etag"),
        ("replace", "a", {"id": "a"}),
        ("replace", "a", {"id": "a"}, ""),
        ("replace", "a", None, "etag"),
        ("delete", "a"),
        ("delete", "a", {"id": "a"}, "etag"),
    ],
)
def test_write_operation_without_guard_or_body_raises(arguments):
    with pytest.raises(ValueError, match="every other write needs one"):
        WriteOperation(*arguments)


def test_write_batch_invalid_rows_fail_individually_with_reason(store):
    [etag] = seed_comments(store, 1)
    invalid_ids = ["a/b", "a\\b", "a?b", "a#b", "a\tb", "a\nb", "a ", "", "x" * 1100]
    invalid_writes = [
        *(
            (build_create(build_comment(invalid_id)), "does not allow this id")
            for invalid_id in invalid_ids
        ),
        (build_create(build_comment("big", text="x" * 2_100_000)), "2 MB"),
        (build_create(build_comment("misplaced", "q")), "another partition"),
        (WriteOperation("create", "one", build_comment("other")), "another id"),
        (build_create(build_comment("bytes", text=b"x")), "not JSON"),
        (WriteOperation("patch", "0", {f"f{n}": n for n in range(11)}, etag), "1 to 10 fields"),
        (WriteOperation("patch", "0", {}, etag), "1 to 10 fields"),
        (WriteOperation("patch", "0", {"periodId": "q"}, etag), "id or partition"),
    ]
    writes = [
        w
        for n, (write, _) in enumerate(invalid_writes, 1)
        for w in (write, build_create(build_comment(n)))
    ]
    results = store.write_batch("comments", "p", writes)
    assert get_statuses(results) == ["failed", "done"] * len(invalid_writes)
    for result, (_, reason) in zip(results[::2], invalid_writes, strict=True):
        assert reason in result.reason
    assert read_comments(store) == {
        str(n): build_comment(n) for n in range(len(invalid_writes) + 1)
    }


def test_row_with_unpaired_surrogate_can_be_read_and_hidden(store):
    row = build_comment(0, text="Fish \ud83c", read=["public"], projectId="7")
    store.write_batch("comments", "p", [build_create(row), build_create(build_comment(1))])
    [stored_row] = store.scan_rows("comments", where=("projectId", ["7"]))
    hide = WriteOperation("replace", "0", stored_row | {"read": ["staff"]}, stored_row["_etag"])
    assert get_statuses(store.write_batch("comments", "p", [hide])) == ["done"]
    assert read_comments(store) == {"0": row | {"read": ["staff"]}, "1": build_comment(1)}


def test_write_nan_stores_null(store):
    store.write_batch("comments", "p", [build_create(build_comment(0, size=math.nan))])
    assert read_comments(store) == {"0": build_comment(0, size=None)}


def test_write_batch_conflicts_do_not_affect_other_writes(store):
    existing_ids = (0, 99, 100, 249)
    store.write_batch(
        "comments", "p", [build_create(build_comment(n, by="push")) for n in existing_ids]
    )
    results = store.write_batch(
        "comments", "p", [build_create(build_comment(n, by="us")) for n in range(250)]
    )
    assert get_statuses(results) == [
        "conflict" if n in existing_ids else "done" for n in range(250)
    ]
    assert read_comments(store) == {
        str(n): build_comment(n, by="push" if n in existing_ids else "us") for n in range(250)
    }


@pytest.mark.parametrize(
    ("count", "text"), [(30, "x" * 100_000), (9, "é" * 60_000)], ids=["ascii", "escaped"]
)
def test_write_batch_accepts_several_megabytes(store, count, text):
    seed_comments(store, count, text=text)
    assert read_comments(store) == {str(n): build_comment(n, text=text) for n in range(count)}


def test_write_batch_separates_null_absent_and_empty_partitions(store):
    partitions = [None, ABSENT, "", "null"]
    rows = [build_comment(0, None), {"id": "0"}, build_comment(0, ""), build_comment(0, "null")]
    for index, (partition, row) in enumerate(zip(partitions, rows, strict=True)):
        [created] = store.write_batch("comments", partition, [build_create(row)])
        [patched] = store.write_batch(
            "comments", partition, [WriteOperation("patch", "0", {"n": index}, created.etag)]
        )
        assert patched.status == "done"
    actual = sorted(store.get_rows("comments", ["0"]), key=lambda row: row["n"])
    assert [row.get("periodId", ABSENT) for row in actual] == partitions
    store.write_batch("comments", ABSENT, [WriteOperation("delete", "0", etag=actual[1]["_etag"])])
    assert sorted(row["n"] for row in store.scan_rows("comments")) == [0, 2, 3]


def test_scan_and_get_read_multiple_pages(store):
    seed_comments(store, 1100)
    assert get_sorted_ids(store.scan_rows("comments")) == list(range(1100))
    assert get_sorted_ids(store.get_rows("comments", [str(n) for n in range(550, 1150)])) == [
        *range(550, 1100)
    ]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (("periodId", ["p", "p", "nowhere"]), [0, 2]),
        (("id", {"1", "2"}), [1, 2]),
        (("projectId", ["7"]), [0, 1]),
        (("projectId", ["7' OR '1'='1", '") OR true --']), []),
        (("projectId", []), []),
    ],
)
def test_scan_with_filter_returns_matching_rows(store, where, expected):
    store.write_batch(
        "comments",
        "p",
        [build_create(build_comment(0, projectId="7")), build_create(build_comment(2))],
    )
    store.write_batch("comments", "q", [build_create(build_comment(1, "q", projectId="7"))])
    store.write_batch("comments", "q", [build_create(build_comment(3, "q", projectId=7))])
    store.write_batch(
        "updates", "0", [build_create({"id": "0", "projectId": "7", "periodId": "p"})]
    )
    assert get_sorted_ids(store.scan_rows("comments", where=where)) == expected


def test_scan_with_fields_returns_one_projection_per_row(store):
    [etag] = seed_comments(store, 1, read=["staff"], author=None, text="long")
    [colliding_etag] = seed_comments(store, 1, "q")
    actual = list(store.scan_rows("comments", fields=["read", "author", "_etag", "absent"]))
    expected = [{"read": ["staff"], "author": None, "_etag": etag}, {"_etag": colliding_etag}]
    assert sorted(actual, key=len, reverse=True) == expected
    assert list(store.scan_rows("comments", fields=[])) == [{}, {}]


def test_empty_request_returns_empty_result(store):
    seed_comments(store, 1)
    assert store.get_rows("comments", []) == store.write_batch("comments", "p", []) == []


def test_get_latest_rows_orders_by_write_time(store):
    etags = seed_comments(store, 5)
    time.sleep(1.05)  # _ts counts whole seconds
    store.write_batch("comments", "p", [WriteOperation("patch", "2", {"text": "edited"}, etags[2])])
    store.write_batch("comments", "q", [build_create(build_comment(9, "q"))])
    assert get_sorted_ids(store.get_latest_rows("comments", 2)) == [2, 9]
    assert store.get_latest_rows("comments", 1, where=("periodId", ["p"]), fields=["id"]) == [
        {"id": "2"}
    ]
    assert get_sorted_ids(store.get_latest_rows("comments", 50)) == [0, 1, 2, 3, 4, 9]


def test_get_partition_field_matches_demi_containers(store):
    assert {name: f"/{store.get_partition_field(name)}" for name in CONTAINERS} == CONTAINERS


@pytest.mark.parametrize(
    "operation",
    [
        lambda store: list(store.scan_rows("coments")),
        lambda store: store.get_rows("coments", ["0"]),
        lambda store: store.write_batch("coments", "p", [build_create(build_comment(0))]),
    ],
    ids=["scan", "get", "write"],
)
def test_missing_container_raises_on_every_call(store, operation):
    for _ in range(2):
        with pytest.raises(UsageError, match='no container "coments"'):
            operation(store)


@pytest.mark.parametrize("seed", range(3))
def test_random_writes_match_dict_model(store, seed):
    rng, expected_rows, etags = random.Random(seed), {}, {}
    for round_number in range(12):
        writes, expected = [], []
        for key in map(str, rng.sample(range(8), 5)):
            operation = rng.choice(["create", "replace", "patch", "delete"])
            is_fresh = key in expected_rows and rng.random() < 0.7
            body = {"patch": {"patched": round_number}, "delete": None}.get(
                operation, build_comment(key, round_number=round_number)
            )
            etag = None if operation == "create" else etags[key] if is_fresh else '"stale"'
            is_committed = key not in expected_rows if operation == "create" else is_fresh
            writes.append(WriteOperation(operation, key, body, etag))
            expected.append("done" if is_committed else "conflict")
            if is_committed and operation == "delete":
                del expected_rows[key]
            elif is_committed:
                expected_rows[key] = expected_rows[key] | body if operation == "patch" else body
        results = store.write_batch("comments", "p", writes)
        assert get_statuses(results) == expected
        etags.update((w.id, o.etag) for w, o in zip(writes, results, strict=True) if o.etag)
    assert read_comments(store) == expected_rows
