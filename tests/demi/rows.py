"""Small comment rows, and the writes that store them."""

from opslib.demi.store import WriteOperation


def build_comment(row_id, period="p", **fields):
    return {"id": str(row_id), "periodId": period, **fields}


def build_create(row):
    return WriteOperation("create", row["id"], row)


def get_statuses(results):
    return [result.status for result in results]


def seed_comments(store, count, period="p", **fields):
    """Store comments 0 to `count` - 1, and return their etags."""
    writes = [build_create(build_comment(n, period, **fields)) for n in range(count)]
    results = store.write_batch("comments", period, writes)
    assert get_statuses(results) == ["done"] * count
    return [result.etag for result in results]


def read_comments(store):
    """Every comment by id, without the fields that the store adds."""
    rows = store.scan_rows("comments")
    return {row["id"]: {k: v for k, v in row.items() if k not in ("_etag", "_ts")} for row in rows}


def get_sorted_ids(rows):
    return sorted(int(row["id"]) for row in rows)
