"""The Source contract. Each test runs on the fake eagle-api and on a real mongod."""

from contextlib import closing
from datetime import timedelta

import pytest

from opslib.common.clock import Clock
from opslib.eagle.source import open_source
from opslib.model.kinds import (
    COMMENTS,
    DOCUMENTS,
    KINDS,
    LISTS,
    NOTIFICATIONS,
    ORGANIZATIONS,
    PERIODS,
    PROJECTS,
    UPDATES,
)
from tests.eagle.fixtures import build_id, get_ids, merge_batches

PUBLIC, PRIVATE = ["sysadmin", "public"], ["sysadmin", "staff"]
OPEN_PROJECT, OTHER_PROJECT, CLOSED_PROJECT, CLOSED_NOTIFICATION, MISSING = (
    build_id(number, "cc") for number in range(5)
)
OPEN_PERIOD, OTHER_PERIOD, CLOSED_PERIOD, GATED_PERIOD = (build_id(n, "bb") for n in range(4))
PAST, FUTURE = "2020-01-02T03:04:05.678Z", "2999-01-01T00:00:00.000Z"


def build_record(kind, key, **fields):
    """A published record of `kind`. A field set to `...` is omitted."""
    record = {"_id": key, "_schemaName": kind.dataset or "Comment", "read": PUBLIC}
    if kind.parents:
        record[kind.parent_field] = OPEN_PERIOD if kind is COMMENTS else OPEN_PROJECT
    if kind is UPDATES:
        record["active"] = True
    return {name: value for name, value in (record | fields).items() if value is not ...}


PARENTS = [
    build_record(PROJECTS, OPEN_PROJECT),
    build_record(PROJECTS, OTHER_PROJECT),
    build_record(PROJECTS, CLOSED_PROJECT, read=PRIVATE),
    build_record(NOTIFICATIONS, CLOSED_NOTIFICATION, read=PRIVATE),
    build_record(PERIODS, OPEN_PERIOD),
    build_record(PERIODS, OTHER_PERIOD, project=OTHER_PROJECT),
    build_record(PERIODS, CLOSED_PERIOD, read=PRIVATE),
    build_record(PERIODS, GATED_PERIOD, project=CLOSED_PROJECT),
]


@pytest.fixture(params=["api", "mongodb"])
def open_with_records(request, serve_both, monkeypatch):
    def open_records(records):
        for name, value in serve_both([*PARENTS, *records])[request.param].items():
            monkeypatch.setenv(name, value)
        source = open_source(Clock())
        request.addfinalizer(source.close)
        assert source.info.name == request.param
        return source

    return open_records


def get_records(source, kind, parent_hints):
    batch = merge_batches(source.get_records(kind, parent_hints))
    assert batch.unknown_keys == batch.failed_parents == {}
    return batch.records


SEARCH_CASES = [
    ({}, True),
    ({"read": ...}, True),
    ({"read": None}, True),
    ({"read": ["PUBLIC"]}, True),
    ({"read": []}, False),
    ({"read": PRIVATE}, False),
    ({"read": ["publications", None]}, False),
    ({"isDeleted": False}, True),
    ({"isDeleted": True}, False),
    ({"isDeleted": "false"}, False),
]
GATE_CASES = [
    ({"project": CLOSED_PROJECT}, False),
    ({"project": CLOSED_NOTIFICATION}, False),
    ({"project": MISSING}, True),
    ({"project": None}, True),
    ({"project": ""}, True),
]
VISIBILITY_CASES = {
    PROJECTS: SEARCH_CASES,
    NOTIFICATIONS: SEARCH_CASES,
    ORGANIZATIONS: SEARCH_CASES,
    DOCUMENTS: [
        *(case for case in SEARCH_CASES if case[0].get("read", PUBLIC) not in (..., None)),
        ({"read": ...}, False),
        ({"read": None}, False),
        *GATE_CASES,
    ],
    PERIODS: SEARCH_CASES + GATE_CASES,
    UPDATES: [
        *SEARCH_CASES,
        *GATE_CASES,
        ({"active": False}, False),
        ({"active": "true"}, False),
        ({"status": None}, True),
        ({"status": "", "publishDate": PAST}, False),
        ({"status": "published", "publishDate": PAST, "active": False}, True),
        ({"status": "published", "publishDate": FUTURE}, False),
        ({"status": "published", "publishDate": None}, False),
        ({"status": "draft", "publishDate": PAST}, False),
        ({"status": "archived", "publishDate": PAST}, False),
    ],
    LISTS: [({}, True), ({"read": ...}, True), ({"read": []}, True), ({"read": PRIVATE}, False)],
    COMMENTS: [
        ({}, True),
        ({"isDeleted": True}, True),
        ({"read": ...}, False),
        ({"read": []}, False),
        ({"read": PRIVATE}, False),
        ({"period": CLOSED_PERIOD}, False),
        ({"period": GATED_PERIOD}, False),
        ({"period": MISSING}, False),
        ({"period": None}, False),
    ],
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_scan_get_and_count_return_only_published_records(open_with_records, kind):
    cases = {build_id(number): case for number, case in enumerate(VISIBILITY_CASES[kind])}
    source = open_with_records([build_record(kind, key, **case[0]) for key, case in cases.items()])
    expected_ids = [key for key, (_, is_published) in cases.items() if is_published]
    scanned_ids = get_ids(merge_batches(source.scan_records(kind)).records)
    assert [key for key in scanned_ids if key in cases] == expected_ids
    assert get_ids(get_records(source, kind, dict.fromkeys(cases, ()))) == expected_ids
    assert source.count_records(kind) == len(scanned_ids)


def test_comment_omits_staff_notes_and_anonymous_author(open_with_records):
    notes = ("eaoNotes", "proponentNotes", "publishedNotes", "rejectedNotes", "rejectedReason")
    stored = dict.fromkeys(notes, "internal") | {"author": "A", "comment": "B", "datePosted": PAST}
    flags = [False, True, None, "false", 0, ...]
    source = open_with_records(
        [build_record(COMMENTS, build_id(n), isAnonymous=f, **stored) for n, f in enumerate(flags)]
    )
    hints = {build_id(number): [OPEN_PERIOD] for number in range(len(flags))}
    scanned = merge_batches(source.scan_records(COMMENTS)).records
    for records in (scanned, get_records(source, COMMENTS, hints)):
        assert [record.get("author") for record in records] == ["A", None, None, None, None, None]
        assert records[1] == {
            "_id": build_id(1),
            "read": PUBLIC,
            "period": OPEN_PERIOD,
            "isAnonymous": True,
            "comment": "B",
            "datePosted": PAST,
        }


@pytest.mark.parametrize(
    ("kind", "withheld"),
    [
        (ORGANIZATIONS, ("address1", "address2", "postal", "description")),
        (UPDATES, ("notifiedAt", "_addedBy", "_updatedBy", "_deletedBy")),
    ],
)
def test_record_omits_withheld_fields_and_keeps_others(open_with_records, kind, withheld):
    expected = build_record(kind, build_id(0), city="Victoria", extra={"empty": {}, "size": 1.5})
    source = open_with_records([expected | dict.fromkeys(withheld, "internal")])
    assert merge_batches(source.scan_records(kind)).records == [expected]


def test_project_is_flattened_to_current_block_with_references_populated(open_with_records):
    proponent = build_record(ORGANIZATIONS, build_id(1), name="Example Mining", read=PRIVATE)
    project = build_record(
        PROJECTS,
        build_id(0),
        currentLegislationYear="legislation_2018",
        legislation_2002={"name": "Old"},
        legislation_2018={"name": "New", "proponent": build_id(1), "eacDecision": MISSING},
        pins=[build_id(1)],
        cacEmail="internal",
    )
    assert get_records(open_with_records([project, proponent]), PROJECTS, {build_id(0): ()}) == [
        {
            "_id": build_id(0),
            "read": PUBLIC,
            "pins": [build_id(1)],
            "name": "New",
            "proponent": proponent,
        }
    ]


@pytest.mark.parametrize(
    ("kind", "parent", "other_parent"),
    [(DOCUMENTS, OPEN_PROJECT, OTHER_PROJECT), (COMMENTS, OPEN_PERIOD, OTHER_PERIOD)],
)
def test_scan_with_parent_keys_returns_their_records_and_completes_each(
    open_with_records, kind, parent, other_parent
):
    records = [build_record(kind, build_id(number)) for number in range(2100)]
    other = build_record(kind, build_id(9999), **{kind.parent_field: other_parent})
    source = open_with_records([*records, other])
    batch = merge_batches(source.scan_records(kind, parent_keys=[parent.upper(), MISSING, "351"]))
    assert get_ids(batch.records) == get_ids(records)
    assert batch.completed_parents == sorted([parent, MISSING])
    assert merge_batches(source.scan_records(kind, parent_keys=[])).records == []


def test_scan_comments_completes_a_period_after_its_last_comment(open_with_records):
    periods = [OPEN_PERIOD, OTHER_PERIOD]
    comments = [build_record(COMMENTS, build_id(n), period=periods[n % 2]) for n in range(2400)]
    records, completed_periods = [], []
    for batch in open_with_records(comments).scan_records(COMMENTS):
        assert not any(record["period"] in completed_periods for record in batch.records)
        records += batch.records
        completed_periods += batch.completed_parents
    assert get_ids(records) == get_ids(comments)
    assert set(periods) <= set(completed_periods)


@pytest.mark.parametrize(
    ("kind", "old_parent", "new_parent"),
    [(DOCUMENTS, OPEN_PROJECT, OTHER_PROJECT), (COMMENTS, OPEN_PERIOD, OTHER_PERIOD)],
)
@pytest.mark.parametrize("key", ["5fba000000000000000000ab", "1" * 24], ids=["hex", "numeric"])
def test_get_records_finds_moved_record_by_key_in_any_case(
    open_with_records, kind, old_parent, new_parent, key
):
    source = open_with_records([build_record(kind, key, **{kind.parent_field: new_parent})])
    [record] = get_records(source, kind, {key.upper(): [old_parent], MISSING: [], "351": []})
    assert (record["_id"], record[kind.parent_field]) == (key, new_parent)


def test_scan_documents_adds_public_images_that_published_updates_name(open_with_records):
    featured, second, moved, private, scheduled, ordinary = map(build_id, range(6))
    source = open_with_records(
        [
            build_record(DOCUMENTS, featured, documentSource="UPDATE"),
            build_record(DOCUMENTS, second, documentSource="update"),
            build_record(DOCUMENTS, moved, documentSource="UPDATE", project=OTHER_PROJECT),
            build_record(DOCUMENTS, private, documentSource="UPDATE", read=PRIVATE),
            build_record(DOCUMENTS, scheduled, documentSource="UPDATE"),
            build_record(DOCUMENTS, ordinary),
            build_record(
                UPDATES,
                build_id(10),
                featuredImage={"document": featured},
                images=[{"document": key} for key in (second, moved, private, ordinary, MISSING)],
            ),
            build_record(
                UPDATES,
                build_id(11),
                status="published",
                publishDate=FUTURE,
                featuredImage={"document": scheduled},
            ),
        ]
    )

    def scan_ids(**options):
        return get_ids(merge_batches(source.scan_records(DOCUMENTS, **options)).records)

    assert scan_ids() == [featured, second, moved, ordinary]
    assert scan_ids(parent_keys=[OPEN_PROJECT]) == [featured, second, ordinary]
    assert scan_ids(parent_keys=[OTHER_PROJECT]) == [moved]
    assert get_ids(get_records(source, DOCUMENTS, {private: (), scheduled: ()})) == [scheduled]


def test_verify_identity_unchanged_server_does_not_raise(open_with_records):
    open_with_records([]).verify_identity()


def test_get_records_ignores_record_of_other_kind(open_with_records):
    source = open_with_records([build_record(DOCUMENTS, build_id(0), period=OPEN_PERIOD)])
    assert get_records(source, UPDATES, {build_id(0): ()}) == []
    assert get_records(source, COMMENTS, {build_id(0): ()}) == []


def test_clock_offset_is_server_time_minus_clock_time(open_with_records):
    class AheadClock(Clock):
        def now(self):
            return super().now() + timedelta(seconds=180)

    open_with_records([])
    with closing(open_source(AheadClock())) as source:
        assert source.get_clock_offset() == pytest.approx(-180, abs=20)
        assert source.usage.requests > 0
