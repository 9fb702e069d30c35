"""The comparison of one record with its rows, as tables of inputs and expected results."""

from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opslib.model.access import AccessLevel
from opslib.model.comparison import MASKED, AccessPolicy, Action, FieldDiff, RecordPair, SkipReason
from opslib.model.finding_details import Condition, UnclaimedRow
from opslib.model.findings import Finding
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
from opslib.model.parents import PublicationStatus
from opslib.model.values import ABSENT
from opslib.rules.mappings import ADDED_FIELDS
from opslib.rules.masking import build_comparison_diffs
from opslib.rules.parents import ParentIndex
from opslib.sync.compare.comparator import Comparator
from tests.rules.builders import ID, NOW, NOW_TEXT, PARENT_ID, PUBLIC, build_test_row
from tests.rules.cases import parametrize_current_cases

PERIOD_ID = "5faf0000000000000000000c"
EAGLE_PUBLIC, STAFF, ADMIN = ["public", "staff", "sysadmin"], ["staff"], ["sysadmin"]
EARLIER, LATER = "2026-01-01T00:00:00.000Z", "2026-02-01T00:00:00.000Z"
SEAL = {"read": ["compliance"], "isPublished": False, "sealedAt": EARLIER}
PRIVATE = {"read": STAFF, "isPublished": False}
TAKEN_OVER = {"demiOwnedAt": EARLIER}
JUST_PUSHED = {"eaglePushedAt": NOW.timestamp() * 1000 - 5000, "_ts": NOW.timestamp() - 5}
HIDE, ALLOW_WIDEN = AccessPolicy(hide_unpublished=True), AccessPolicy(allow_widen=True)

PROJECT = {
    "id": "7",
    "eagleId": PARENT_ID,
    "sourceSystem": "track",
    "name": "Dam",
    "read": EAGLE_PUBLIC,
    "isPublished": True,
    "sources": {"track": {"id": 7}, "eagle": {"read": EAGLE_PUBLIC, "dateUpdated": LATER}},
}
TWIN = PROJECT | {"id": f"eagle-{PARENT_ID}", "sourceSystem": "eagle", "sources": {"track": None}}
PERIOD = {"id": PERIOD_ID, "eagleId": PERIOD_ID, "projectId": "7", "read": PUBLIC}
RECORD_FIELDS = {
    PROJECTS: {"_id": PARENT_ID, "name": "Dam", "dateUpdated": LATER},
    LISTS: {"name": "Letter"},
    ORGANIZATIONS: {"name": "Alder Ltd", "city": "Hope"},
    NOTIFICATIONS: {"name": "Pit"},
    UPDATES: {"project": PARENT_ID, "headline": "News", "active": True},
    DOCUMENTS: {"project": PARENT_ID, "displayName": "Letter", "description": "About"},
    PERIODS: {"project": PARENT_ID, "instructions": "Comment", "dateUpdated": LATER},
    COMMENTS: {"period": PERIOD_ID, "comment": "Text", "author": "Name", "isAnonymous": False},
}
PLACEMENTS = {
    DOCUMENTS: {"projectId": "7"},
    PERIODS: {"projectId": "7"},
    COMMENTS: {"projectId": "7", "periodId": PERIOD_ID},
}


def merge_fields(base, fields):
    return {field: value for field, value in (base | fields).items() if value is not ABSENT}


def build_record(kind, **fields):
    return merge_fields({"_id": ID, "read": EAGLE_PUBLIC, **RECORD_FIELDS[kind]}, fields)


def build_stored(kind, **fields):
    """Return the row that is in sync with `build_record(kind)`, with `fields` changed."""
    if kind is PROJECTS:
        return merge_fields(PROJECT, fields)
    row = build_test_row(kind, build_record(kind), placement=PLACEMENTS.get(kind))
    return merge_fields(row, fields)


def build_index(projects=(PROJECT,), period=PERIOD, *, is_published=True):
    index, status = ParentIndex(), PublicationStatus.PUBLISHED if is_published else None
    index.put_rows(PROJECTS, PARENT_ID, projects, status)
    period_status = index.resolve_parent(PERIODS, {"project": PARENT_ID}).publication_status
    index.put_rows(PERIODS, PERIOD_ID, [period], status and period_status)
    return index


def compare_rows(kind, record, rows, *, index=None, policy=None, source_queried=True):
    key = PARENT_ID if kind is PROJECTS else ID
    pair = RecordPair(key, list(rows), record, source_queried)
    instance = Comparator(index or build_index(), policy or AccessPolicy(), 120)
    return instance.compare_pair(kind, pair, NOW, {})


def get_field_diffs(comparison):
    return build_comparison_diffs(comparison.result.kind, comparison, NOW)


class Case(NamedTuple):
    """`record` and each of `rows` are changes to an in-sync pair. A `record` of None is absent."""

    kind: object
    record: dict | None
    rows: list
    findings: set
    action: Action | None = None
    skip_reason: SkipReason | None = None
    is_leak: bool = False
    written: dict | None = None
    """Fields that the first written row must have."""
    projects: tuple = (PROJECT,)
    period: dict = PERIOD
    is_parent_published: bool = True
    policy: AccessPolicy | None = None


ACL, LEAK, STALE, HELD = Finding.ACL_MISMATCH, Finding.LEAK, Finding.STALE, Finding.HELD
PRIVATE_PROJECT, OWNED_PROJECT = (PROJECT | PRIVATE,), (PROJECT | TAKEN_OVER,)
ADMIN_PROJECT = (PROJECT | {"read": ["sysadmin", "inspector"]},)
DEMI_ROW = {"id": "uuid", "sourceSystem": "demi"}

CASES = {
    "missing row": Case(
        DOCUMENTS,
        {},
        [],
        {Finding.EAGLE_ONLY},
        Action.CREATE,
        written={"read": PUBLIC, "projectId": "7"},
    ),
    "missing row under private parent": Case(
        DOCUMENTS,
        {},
        [],
        {Finding.EAGLE_ONLY},
        Action.CREATE,
        written=PRIVATE,
        projects=PRIVATE_PROJECT,
    ),
    "missing row under admin-only parent": Case(
        DOCUMENTS,
        {},
        [],
        {Finding.EAGLE_ONLY},
        Action.CREATE,
        written={"read": ADMIN},
        projects=ADMIN_PROJECT,
    ),
    "missing row and parent": Case(
        DOCUMENTS, {}, [], {Finding.EAGLE_ONLY}, None, SkipReason.NO_PARENT, projects=()
    ),
    "missing row under unpublished parent": Case(
        DOCUMENTS, {}, [], {Finding.UNRESOLVED}, is_parent_published=False
    ),
    "missing project": Case(
        PROJECTS, {}, [], {Finding.EAGLE_ONLY}, None, SkipReason.SEEDED_ELSEWHERE
    ),
    "stale field": Case(
        ORGANIZATIONS, {"city": "Yale"}, [{}], {STALE}, Action.REWRITE, written={"city": "Yale"}
    ),
    "stale field just pushed": Case(
        ORGANIZATIONS, {"city": "Yale"}, [JUST_PUSHED], {STALE}, None, SkipReason.JUST_PUSHED
    ),
    "stale field from older record": Case(
        PERIODS,
        {"instructions": "Old", "dateUpdated": EARLIER},
        [{}],
        {STALE},
        None,
        SkipReason.OLDER_RECORD,
    ),
    "private row with older record": Case(
        PERIODS,
        {"dateUpdated": EARLIER},
        [PRIVATE],
        {ACL, STALE},
        None,
        SkipReason.OLDER_RECORD,
        policy=ALLOW_WIDEN,
    ),
    "older record under private parent": Case(
        PERIODS,
        {"dateUpdated": EARLIER},
        [{}],
        {ACL, STALE},
        Action.NARROW,
        SkipReason.OLDER_RECORD,
        True,
        PRIVATE | {"dateUpdated": LATER},
        PRIVATE_PROJECT,
    ),
    "redacted comment": Case(
        COMMENTS, {"comment": "[removed]"}, [{}], {STALE}, Action.REWRITE, is_leak=True
    ),
    "comment made anonymous": Case(
        COMMENTS,
        {"isAnonymous": True, "author": ABSENT},
        [{}],
        {STALE},
        Action.REWRITE,
        is_leak=True,
        written={"isAnonymous": True, "author": "Name"},
    ),
    "comment that gains a number": Case(COMMENTS, {"commentId": 4}, [{}], {STALE}, Action.REWRITE),
    "update made a draft": Case(
        UPDATES, {"status": "draft"}, [{}], {STALE}, Action.REWRITE, is_leak=True
    ),
    "wrong published flag": Case(
        COMMENTS, {}, [{"isPublished": False}], {ACL}, Action.REWRITE, written={"isPublished": True}
    ),
    "private comment": Case(COMMENTS, {}, [PRIVATE], {ACL}, Action.WIDEN, written={"read": PUBLIC}),
    "private document": Case(DOCUMENTS, {}, [PRIVATE], {ACL}, None, SkipReason.TAKEDOWN),
    "private document with allow_widen": Case(
        DOCUMENTS, {}, [PRIVATE], {ACL}, Action.WIDEN, policy=ALLOW_WIDEN
    ),
    "held document": Case(
        DOCUMENTS, {}, [PRIVATE | {"levelHeldAt": EARLIER}], {HELD}, policy=ALLOW_WIDEN
    ),
    "sealed document": Case(DOCUMENTS, {"displayName": "New"}, [SEAL], {HELD}, policy=ALLOW_WIDEN),
    "compliance level without seal": Case(
        DOCUMENTS, {}, [SEAL | {"sealedAt": ABSENT}], {ACL}, Action.WIDEN
    ),
    "deleted document": Case(
        DOCUMENTS, {}, [PRIVATE | {"isDeleted": True}], {HELD}, policy=ALLOW_WIDEN
    ),
    "public row under private parent": Case(
        DOCUMENTS,
        {},
        [{}],
        {ACL},
        Action.NARROW,
        is_leak=True,
        written=PRIVATE | {"ownRead": EAGLE_PUBLIC},
        projects=PRIVATE_PROJECT,
    ),
    "public row under sealed parent": Case(
        DOCUMENTS, {}, [{}], {ACL, HELD}, Action.NARROW, is_leak=True, projects=(PROJECT | SEAL,)
    ),
    "public row under deleted parent": Case(
        DOCUMENTS,
        {},
        [{}],
        {ACL},
        Action.NARROW,
        is_leak=True,
        projects=(PROJECT | {"isDeleted": True},),
    ),
    "team row under admin-only parent": Case(
        PERIODS,
        {},
        [{"read": ["team"], "isPublished": False}],
        {ACL},
        Action.NARROW,
        written={"read": ADMIN},
        projects=(PROJECT | {"read": ADMIN},),
    ),
    "admin-only document under team parent": Case(
        DOCUMENTS,
        {},
        [{"read": ADMIN, "isPublished": False}],
        {ACL},
        None,
        SkipReason.TAKEDOWN,
        projects=(PROJECT | {"read": ["team"]},),
    ),
    "update without read that is hidden": Case(
        UPDATES,
        {"read": ABSENT, "status": "published", "publishDate": EARLIER},
        [{"read": [], "isPublished": False}],
        {ACL, STALE},
        Action.WIDEN,
        written={"read": EAGLE_PUBLIC},
    ),
    "orphan update that is private": Case(
        UPDATES,
        {},
        [{"read": [], "isPublished": False}],
        set(),
        projects=(),
        is_parent_published=False,
    ),
    "unpublished record": Case(COMMENTS, None, [{}], {LEAK}, None, SkipReason.UNPUBLISHED, True),
    "unpublished record with hide": Case(
        DOCUMENTS,
        None,
        [{}],
        {LEAK},
        Action.HIDE,
        None,
        True,
        PRIVATE | {"ownRead": STAFF},
        policy=HIDE,
    ),
    "unpublished record just pushed": Case(
        COMMENTS, None, [JUST_PUSHED], {LEAK}, None, SkipReason.JUST_PUSHED, True, policy=HIDE
    ),
    "unpublished record that is private": Case(
        COMMENTS, None, [PRIVATE], {Finding.HIDDEN}, policy=HIDE
    ),
    "unpublished ancestor": Case(
        COMMENTS, {}, [{}], {LEAK}, Action.HIDE, None, True, is_parent_published=False, policy=HIDE
    ),
    "wrong partition": Case(
        PERIODS,
        {},
        [{"projectId": "8"}],
        {Finding.MISFILED},
        Action.MOVE,
        written={"projectId": "7"},
    ),
    "wrong project on comment": Case(
        COMMENTS,
        {},
        [{"projectId": "8"}],
        {Finding.MISFILED},
        Action.REWRITE,
        written={"projectId": "7"},
    ),
    "two copies": Case(
        PERIODS,
        {},
        [{}, {"projectId": "8"}],
        {Finding.DUPLICATE},
        Action.MERGE,
        written={"projectId": "7"},
    ),
    "pending chunk restamp": Case(
        DOCUMENTS, {}, [{"parentFieldsPending": True}], {Finding.PENDING}, Action.RESTAMP
    ),
    "document under private twin": Case(
        DOCUMENTS,
        {},
        [PRIVATE | {"projectId": TWIN["id"]}],
        {ACL, Finding.MISFILED},
        Action.MOVE,
        written={"read": PUBLIC},
        projects=(PROJECT, TWIN | PRIVATE),
    ),
    "private document under private twin": Case(
        DOCUMENTS,
        {},
        [PRIVATE | {"projectId": TWIN["id"], "ownRead": STAFF}],
        {ACL, Finding.MISFILED},
        Action.MOVE,
        SkipReason.TAKEDOWN,
        written=PRIVATE | {"ownRead": STAFF},
        projects=(PROJECT, TWIN | PRIVATE),
    ),
    "parent with upper-case Eagle id": Case(
        DOCUMENTS,
        None,
        [{}],
        {LEAK},
        None,
        SkipReason.UNPUBLISHED,
        True,
        projects=(PROJECT | {"eagleId": PARENT_ID.upper()},),
    ),
    "owned row": Case(PERIODS, {"instructions": "Other"}, [DEMI_ROW], {HELD}, policy=HIDE),
    "owned row without record": Case(PERIODS, None, [DEMI_ROW], {HELD}, policy=HIDE),
    "owned row that is private": Case(
        PERIODS, {}, [DEMI_ROW | PRIVATE], {HELD}, policy=ALLOW_WIDEN
    ),
    "owned row under private parent": Case(
        UPDATES,
        None,
        [DEMI_ROW],
        {HELD, ACL},
        Action.NARROW,
        is_leak=True,
        written=PRIVATE,
        projects=PRIVATE_PROJECT,
    ),
    "owned and mirrored rows under private parent": Case(
        PERIODS, {}, [{}, DEMI_ROW], {ACL}, Action.NARROW, is_leak=True, projects=PRIVATE_PROJECT
    ),
    "child of unpublished owned project": Case(
        DOCUMENTS,
        None,
        [{}],
        {HELD},
        projects=OWNED_PROJECT,
        is_parent_published=False,
        policy=HIDE,
    ),
    "grandchild of unpublished owned project": Case(
        COMMENTS, None, [{}], {HELD}, projects=OWNED_PROJECT, is_parent_published=False, policy=HIDE
    ),
    "child of private owned project": Case(
        DOCUMENTS,
        None,
        [{}],
        {HELD, ACL},
        Action.NARROW,
        is_leak=True,
        projects=(PROJECT | TAKEN_OVER | PRIVATE,),
        is_parent_published=False,
    ),
    "private child of unpublished owned project": Case(
        PERIODS,
        {},
        [PRIVATE],
        {HELD},
        projects=OWNED_PROJECT,
        is_parent_published=False,
        policy=ALLOW_WIDEN,
    ),
    "unpublished child of published owned project": Case(
        DOCUMENTS, None, [{}], {LEAK}, None, SkipReason.UNPUBLISHED, True, projects=OWNED_PROJECT
    ),
    "child of owned period under unpublished project": Case(
        COMMENTS,
        None,
        [{}],
        {LEAK},
        None,
        SkipReason.UNPUBLISHED,
        True,
        period=PERIOD | {"sourceSystem": "demi"},
        is_parent_published=False,
    ),
    "unpublished project with hide": Case(
        PROJECTS,
        None,
        [{}],
        {LEAK},
        Action.HIDE,
        None,
        True,
        PRIVATE | {"cascadePendingAt": NOW_TEXT},
        policy=HIDE,
    ),
    "private project": Case(
        PROJECTS, {}, [PRIVATE], {ACL}, None, SkipReason.TAKEDOWN, policy=ALLOW_WIDEN
    ),
    "private Track project": Case(
        PROJECTS,
        None,
        [PRIVATE | {"eagleId": None, "sources": {"track": {}}}],
        {Finding.TRACK_ONLY},
    ),
    "public Track project": Case(
        PROJECTS,
        None,
        [{"eagleId": None, "sources": {"track": {}}}],
        {LEAK},
        None,
        SkipReason.UNPUBLISHED,
        True,
    ),
    "project created in DEMI": Case(
        PROJECTS, None, [{"eagleId": None, "sources": {}}], {HELD}, policy=HIDE
    ),
    "project created and sent by DEMI": Case(
        PROJECTS,
        None,
        [{"sources": {}, "syncOut": {"eagle": {"mintedId": PARENT_ID}}}],
        {HELD},
        policy=HIDE,
    ),
    "project created in DEMI and linked to Eagle": Case(
        PROJECTS, None, [{"sources": {}}], {LEAK}, Action.HIDE, None, True, policy=HIDE
    ),
    "public project taken over": Case(PROJECTS, None, [TAKEN_OVER], {HELD}, policy=HIDE),
    "private project taken over": Case(PROJECTS, {}, [TAKEN_OVER | PRIVATE], {HELD}),
    "public project deleted in DEMI": Case(
        PROJECTS,
        {},
        [{"isDeleted": True}],
        {HELD, ACL},
        Action.NARROW,
        is_leak=True,
        written=PRIVATE,
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_compare_pair_case_returns_expected_result(case):
    record = None if case.record is None else build_record(case.kind, **case.record)
    rows = [build_stored(case.kind, **fields) for fields in case.rows]
    index = build_index(case.projects, case.period, is_published=case.is_parent_published)

    comparison = compare_rows(case.kind, record, rows, index=index, policy=case.policy)

    diff = comparison.result
    actual = (
        (set(diff.findings), diff.action, diff.skip_reason, diff.is_leak)
        if diff
        else (set(), None, None, False)
    )
    assert actual == (case.findings, case.action, case.skip_reason, case.is_leak)
    assert (comparison.change is None) is (case.action is None)
    if case.written:
        assert {field: comparison.change.after[0][field] for field in case.written} == case.written


@pytest.mark.parametrize("kind", KINDS.values(), ids=repr)
def test_compare_pair_in_sync_row_of_either_version_has_no_diff(kind):
    record = build_record(
        kind, sortOrder=3, phaseName="Review", company="Alder", datePosted=EARLIER
    )
    newest_row = (
        build_stored(kind)
        if kind is PROJECTS
        else build_test_row(kind, record, placement=PLACEMENTS.get(kind))
    )
    legacy_row = merge_fields(newest_row, dict.fromkeys(ADDED_FIELDS.get(kind, ()), ABSENT))
    assert compare_rows(kind, record, [newest_row]).result is None
    assert compare_rows(kind, record, [legacy_row]).result is None


IMAGE = {"document": "d", "caption": None, "credit": None}
ACCEPTED_VALUES = {
    "null notification date": (NOTIFICATIONS, {}, {"notificationReceivedDate": None}),
    "stored notification date": (NOTIFICATIONS, {}, {"notificationReceivedDate": EARLIER}),
    "null pinned": (UPDATES, {"pinned": None}, {"pinned": None, "type": ABSENT}),
    "pinned as text": (UPDATES, {"pinned": "yes"}, {"pinned": "yes"}),
    "headline with controls": (UPDATES, {"headline": "a\u202eb"}, {"headline": "a\u202eb"}),
    "image text with controls": (
        UPDATES,
        {"images": [IMAGE | {"alt": "a&#x202E;&euro;"}]},
        {"images": [IMAGE | {"alt": "a\u202e&euro;"}]},
    ),
    "push defaults": (DOCUMENTS, {}, {"sortOrder": 0, "uploadSha256": "ab", "datePosted": EARLIER}),
    "unparsable date": (DOCUMENTS, {"datePosted": "last spring"}, {"datePosted": EARLIER}),
    "JavaScript date": (
        DOCUMENTS,
        {"datePosted": "Sun Jan 22 2017 12:10:00 GMT-0800 (Pacific Standard Time)"},
        {"datePosted": "2017-01-22T20:10:00.000Z"},
    ),
    "push casts": (
        PERIODS,
        {"isVetted": False, "vettedPercent": "50", "userCan": "x"},
        {"isVetted": "false", "vettedPercent": 50, "commentIdCount": 0},
    ),
    "comment from DEMI's backfill": (COMMENTS, {"location": "Hope", "datePosted": EARLIER}, {}),
    "staff notes": (COMMENTS, {}, {"eaoNotes": "Note", "publishedNotes": "Note"}),
    "list item without roles": (LISTS, {"read": []}, PRIVATE),
}


@pytest.mark.parametrize(("kind", "record", "row"), ACCEPTED_VALUES.values(), ids=ACCEPTED_VALUES)
def test_compare_pair_value_that_a_correct_mirror_stores_has_no_diff(kind, record, row):
    assert (
        compare_rows(kind, build_record(kind, **record), [build_stored(kind, **row)]).result is None
    )


def test_compare_pair_legacy_acl_under_admin_only_parent_has_no_diff():
    row = build_stored(DOCUMENTS, read=["team"], isPublished=False)
    index = build_index(ADMIN_PROJECT)
    assert compare_rows(DOCUMENTS, build_record(DOCUMENTS), [row], index=index).result is None


def test_compare_pair_stored_newest_field_that_differs_is_stale():
    comparison = compare_rows(
        PERIODS, build_record(PERIODS, phaseName="Review"), [build_stored(PERIODS)]
    )
    assert get_field_diffs(comparison) == (FieldDiff("phaseName", "Review", ""),)


@pytest.mark.parametrize("fields", [{}, DEMI_ROW, {"sourceSystem": "engage"}])
def test_compare_pair_row_under_private_parent_changes_only_access(fields):
    row = build_stored(PERIODS, phaseName=ABSENT, **fields)
    comparison = compare_rows(
        PERIODS, build_record(PERIODS), [row], index=build_index(PRIVATE_PROJECT)
    )
    marker = {"version": 1, "read": ["staff"], "eaglePushedAt": None, "withAncestor": True}
    assert comparison.change.after == (
        row | PRIVATE | ({"opslibHidden": marker} if fields else {}),
    )


def test_get_key_upper_case_eagle_id_is_lower_case():
    assert PROJECTS.get_key(PROJECT | {"eagleId": PARENT_ID.upper()}) == PARENT_ID


def hide_stored(kind, **fields):
    return compare_rows(kind, None, [build_stored(kind, **fields)], policy=HIDE).change.after[0]


@pytest.mark.parametrize("kind", [PROJECTS, DOCUMENTS, UPDATES, COMMENTS], ids=repr)
def test_compare_pair_hidden_by_opslib_and_published_again_is_restored(kind):
    comparison = compare_rows(kind, build_record(kind), [hide_stored(kind)])

    [row] = comparison.change.after
    assert (comparison.result.action, comparison.result.skip_reason) == (Action.WIDEN, None)
    assert "opslibHidden" not in row
    assert "public" in (row.get("ownRead") or row["sources"]["eagle"]["read"])
    assert compare_rows(kind, build_record(kind), [row]).result is None


@pytest.mark.parametrize("kind", [PROJECTS, DOCUMENTS], ids=repr)
@pytest.mark.parametrize(
    "later_change",
    [
        {"opslibHidden": ABSENT},
        {"opslibHidden": {"version": 2}},
        {"read": ["team"]},
        {"read": ["staff", "idir"]},
        {"eaglePushedAt": 5},
        {"levelHeldAt": EARLIER},
        SEAL,
    ],
    ids=str,
)
def test_compare_pair_hidden_row_changed_since_is_not_restored(kind, later_change):
    row = merge_fields(hide_stored(kind), later_change)
    assert compare_rows(kind, build_record(kind), [row]).change is None


def test_compare_pair_hidden_project_with_older_record_is_not_restored():
    record = build_record(PROJECTS, dateUpdated=EARLIER)
    comparison = compare_rows(PROJECTS, record, [hide_stored(PROJECTS)])
    assert (comparison.change, comparison.result.skip_reason) == (None, SkipReason.OLDER_RECORD)


def test_compare_pair_hide_of_takedown_with_public_copy_is_not_marked():
    rows = [build_stored(DOCUMENTS, **PRIVATE), build_stored(DOCUMENTS, projectId="8")]
    [row] = compare_rows(DOCUMENTS, None, rows, policy=HIDE).change.after
    assert compare_rows(DOCUMENTS, build_record(DOCUMENTS), [row]).change is None


def test_compare_pair_hide_of_update_with_empty_acl_stops_inheritance():
    sources = {"eagle": {"read": [], "status": "published"}}
    assert hide_stored(UPDATES, sources=sources)["sources"]["eagle"]["read"] == STAFF


def test_compare_pair_source_not_queried_has_no_diff():
    comparison = compare_rows(
        COMMENTS, None, [build_stored(COMMENTS)], policy=HIDE, source_queried=False
    )
    assert comparison.result is None


def test_compare_pair_change_has_field_diffs_for_content_access_and_parent():
    row = build_stored(DOCUMENTS, description="1 Example Road", projectId="8", **PRIVATE)
    record = build_record(DOCUMENTS, displayName="Report")
    assert set(get_field_diffs(compare_rows(DOCUMENTS, record, [row], policy=ALLOW_WIDEN))) == {
        FieldDiff("description", "About", "(14 characters)"),
        FieldDiff("displayName", "Report", "Letter"),
        FieldDiff("displayNameSort", "report", "letter"),
        FieldDiff("projectId", "7", "8"),
        FieldDiff("read", '["staff","idir","public"]', '["staff"]'),
        FieldDiff("isPublished", "true", "false"),
    }


def test_compare_pair_redacted_comment_masks_both_values():
    comparison = compare_rows(
        COMMENTS, build_record(COMMENTS, comment="New"), [build_stored(COMMENTS)]
    )
    assert get_field_diffs(comparison) == (FieldDiff("comment", MASKED, MASKED),)


def test_compare_pair_possible_takedown_has_expected_level_without_change():
    comparison = compare_rows(
        DOCUMENTS, build_record(DOCUMENTS), [build_stored(DOCUMENTS, **PRIVATE)]
    )
    assert (comparison.result.stored_level, comparison.result.expected_level) == (
        AccessLevel.STAFF,
        AccessLevel.PUBLIC,
    )
    assert [diff.field for diff in get_field_diffs(comparison)] == ["read", "isPublished"]


@pytest.mark.parametrize(
    ("kind", "record", "row", "expected"),
    [
        (DOCUMENTS, None, {}, "Letter"),
        (DOCUMENTS, {}, PRIVATE, "Letter"),
        (DOCUMENTS, None, PRIVATE, ""),
        (DOCUMENTS, {}, SEAL, ""),
        (UPDATES, None, {"status": "draft"}, ""),
        (UPDATES, {"status": "draft", "headline": "Draft"}, {"status": "draft"}, ""),
    ],
)
def test_compare_pair_name_is_shown_only_if_one_side_is_public(kind, record, row, expected):
    record = None if record is None else build_record(kind, **record)
    assert compare_rows(kind, record, [build_stored(kind, **row)]).result.name == expected


@parametrize_current_cases("periodTarget")
def test_compare_pair_period_is_created_only_if_push_finds_no_row(case):
    record = case["input"]["record"] | {"project": PARENT_ID, "read": EAGLE_PUBLIC}
    rows, index = case["input"]["rows"], build_index()
    index.put_unclaimed_periods(rows)
    own_rows = [row for row in rows if PERIODS.get_key(row) == record["_id"]]

    diff = compare_rows(PERIODS, record, own_rows, index=index).result

    assert (diff.action is Action.CREATE) is (case["expected"] is None)
    if case["expected"] and not own_rows:
        assert diff.findings == {Finding.EAGLE_ONLY: UnclaimedRow(case["expected"])}
        assert (diff.skip_reason, diff.is_fixed_by_repush) == (SkipReason.UNCLAIMED_ROW, True)


@parametrize_current_cases("reconcileProject")
def test_compare_pair_deleted_project_is_drift_only_if_eagle_restored_it(case):
    record = build_record(PROJECTS) if case["input"]["listedByEagle"] else None
    comparison = compare_rows(PROJECTS, record, [case["input"]["row"]], policy=HIDE)
    expected_findings = {
        "demiDeleted": {HELD: Condition.DELETED_IN_DEMI},
        "retired": {HELD: Condition.DELETED_IN_DEMI},
        "staleRetired": {ACL: Condition.DELETE_NOT_CLEARED},
    }
    assert comparison.result.findings == expected_findings[case["expected"]["finding"]]
    assert (comparison.result.is_drift, comparison.change) == (case["expected"]["drift"], None)


acls = st.sampled_from(
    [PUBLIC, PUBLIC, EAGLE_PUBLIC, STAFF, ADMIN, ["team"], [], ["compliance", "public"]]
)
row_changes = st.fixed_dictionaries(
    {},
    optional={
        "read": acls,
        "isPublished": st.booleans(),
        "isDeleted": st.booleans(),
        "projectId": st.sampled_from(["7", "8"]),
        "sourceSystem": st.sampled_from(["eagle", "demi"]),
        "levelHeldAt": st.just(EARLIER),
        "sealedAt": st.just(EARLIER),
        "parentFieldsPending": st.booleans(),
        "ownRead": acls,
    },
)
record_changes = st.fixed_dictionaries(
    {},
    optional={
        "read": acls | st.just(ABSENT),
        "isDeleted": st.booleans(),
        "status": st.sampled_from([None, "draft"]),
        "description": st.just("Edited"),
        "comment": st.just("Edited"),
        "dateUpdated": st.just(EARLIER),
    },
)


@settings(max_examples=400)
@given(
    kind=st.sampled_from([LISTS, UPDATES, DOCUMENTS, PERIODS, COMMENTS]),
    record_fields=record_changes,
    row_fields=st.sampled_from([{}, JUST_PUSHED]) | row_changes,
    parent_acl=st.just(PUBLIC) | acls,
    is_published=st.sampled_from([True, True, False]),
)
def test_compare_pair_early_exit_equals_full_comparison(
    kind, record_fields, row_fields, parent_acl, is_published
):
    record, rows = build_record(kind, **record_fields), [build_stored(kind, **row_fields)]
    parent_fields = {"read": parent_acl}
    index = build_index(
        [PROJECT | parent_fields], PERIOD | parent_fields, is_published=is_published
    )
    comparison = compare_rows(kind, record, rows, index=index)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "opslib.sync.compare.comparator._is_public_as_expected", lambda *arguments: False
        )
        assert compare_rows(kind, record, rows, index=index) == comparison
    if comparison.change and kind.parents and not is_published:
        assert comparison.result.action is not Action.WIDEN
