import json
import re
from collections import Counter
from dataclasses import fields, replace
from statistics import mean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opslib.sandbox.corpus import DEMO, CorpusSize, build_project_rows, generate_corpus
from opslib.sandbox.seed import build_mirror_rows
from tests.support.large_corpus import PRODUCTION, scale_size, skew_partitions

SCHEMAS = {
    "projects": "Project",
    "notifications": "ProjectNotification",
    "documents": "Document",
    "periods": "CommentPeriod",
    "comments": "Comment",
    "updates": "RecentActivity",
    "organizations": "Organization",
    "list_items": "List",
}
RECORDS = generate_corpus(DEMO, 1)


def list_published(records, schema):
    return [
        r
        for r in records
        if r["_schemaName"] == schema
        and "public" in r.get("read", ["public"])
        and r.get("documentSource") != "UPDATE"
    ]


def count_by_parent(records, schema, parent):
    return Counter(record[parent] for record in list_published(records, schema))


def test_generate_corpus_same_seed_is_deterministic():
    assert generate_corpus(DEMO, 1) == RECORDS != generate_corpus(DEMO, 2)


@given(st.builds(CorpusSize, **{field.name: st.integers(1, 40) for field in fields(CorpusSize)}))
def test_generate_corpus_any_size_has_its_counts_and_unpublished_records(corpus_size):
    records = generate_corpus(corpus_size)
    totals = Counter(record["_schemaName"] for record in records)
    for name, schema in SCHEMAS.items():
        assert len(list_published(records, schema)) == getattr(corpus_size, name) < totals[schema]


def test_corpus_size_zero_count_raises():
    with pytest.raises(ValueError, match="projects of at least 1"):
        replace(DEMO, projects=0)


def test_generate_corpus_ids_are_distinct_and_not_numeric():
    ids = [record["_id"] for record in RECORDS]
    assert len(set(ids)) == len(ids)
    assert all(re.fullmatch("[0-9a-f]{24}", id_) and re.search("[a-df]", id_) for id_ in ids)


def test_generate_corpus_records_are_json_with_past_dates():
    assert json.loads(json.dumps(RECORDS)) == RECORDS
    dates = [value for r in RECORDS for key, value in r.items() if key.startswith("date")]
    assert all(re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", date) for date in dates)
    assert max(dates) < "2026"


@pytest.mark.parametrize(
    ("corpus_size", "partition", "period"),
    [
        (scale_size(PRODUCTION, 0.1), 250, 500),
        (scale_size(skew_partitions(PRODUCTION), 0.1), 3050, 2000),
    ],
)
def test_generate_corpus_skew_matches_largest_sizes(corpus_size, partition, period):
    records = generate_corpus(corpus_size)
    comments = count_by_parent(records, "Comment", "period")
    assert max(count_by_parent(records, "Document", "project").values()) == partition
    assert max(comments.values()) == period
    assert len(comments) == 90


def test_generate_corpus_comments_average_700_bytes():
    comments = list_published(RECORDS, "Comment")
    assert 600 < mean(len(comment["comment"]) for comment in comments) < 800
    assert {comment["isAnonymous"] for comment in comments} == {True, False}


def test_generate_corpus_updates_include_legacy_and_parentless():
    updates = list_published(RECORDS, "RecentActivity")
    assert {"read" in update for update in updates} == {True, False}
    assert {update["project"] is None for update in updates} == {True, False}


def test_generate_corpus_update_images_are_named_by_updates_and_seeded():
    images = {r["_id"]: r["project"] for r in RECORDS if r.get("documentSource") == "UPDATE"}
    references = {
        image["document"]: update["project"]
        for update in list_published(RECORDS, "RecentActivity")
        if "featuredImage" in update
        for image in (update["featuredImage"], *update["images"])
    }
    rows = [row for _, row in build_mirror_rows(RECORDS) if row.get("documentSource") == "UPDATE"]
    assert len(images) == 4
    assert references == images
    assert {row["id"]: row["isPublished"] for row in rows} == dict.fromkeys(images, True)


def test_generate_corpus_update_images_change_no_other_id():
    ids = [record["_id"] for record in RECORDS if record.get("documentSource") != "UPDATE"]
    assert ids == [record["_id"] for record in generate_corpus(replace(DEMO, update_images=0), 1)]


def test_generate_corpus_first_notification_has_88_comments():
    first = list_published(RECORDS, "ProjectNotification")[0]["_id"]
    [period] = [p for p in list_published(RECORDS, "CommentPeriod") if p["project"] == first]
    assert count_by_parent(RECORDS, "Comment", "period")[period["_id"]] == 88
    assert count_by_parent(RECORDS, "Document", "project")[first] == 5


def test_build_project_rows_public_rows_match_published_projects():
    rows = [row for row in build_project_rows(RECORDS) if row["isPublished"]]
    assert [row["eagleId"] for row in rows] == [
        p["_id"] for p in list_published(RECORDS, "Project")
    ]
    assert Counter(row["id"].startswith("eagle-") for row in rows) == {False: 11, True: 1}


def test_build_project_rows_private_rows_are_track_only_or_collide():
    rows = build_project_rows(RECORDS)
    first, second, _ = (n["_id"] for n in list_published(RECORDS, "ProjectNotification"))
    assert [r["eagleId"] for r in rows if r["read"] == ["staff"]] == [None, None, first, second]
    assert len({row["id"] for row in rows}) == len(rows)
