"""Which stored row a record belongs under."""

import pytest

from opslib.model.kinds import COMMENTS, DOCUMENTS, NOTIFICATIONS, PERIODS, PROJECTS, UPDATES
from opslib.model.parents import PublicationStatus
from opslib.rules.parents import ParentIndex
from opslib.rules.takedowns import is_possible_takedown
from tests.rules.builders import ID, PARENT_ID, PUBLIC

TRACK = {"id": "351", "eagleId": PARENT_ID, "sourceSystem": "track", "read": ["staff"]}
TWIN = {"id": f"eagle-{PARENT_ID}", "eagleId": PARENT_ID, "sourceSystem": "eagle", "read": PUBLIC}
NOTIFICATION = {"id": PARENT_ID, "eagleId": PARENT_ID, "read": ["staff"]}
SEAL = {"read": ["compliance"], "sealedAt": "2026-01-01T00:00:00.000Z"}
CHILD = {"_id": ID, "project": PARENT_ID, "read": ["public"]}


def build_index(projects=(), notifications=(), published=(PROJECTS,)):
    parents = ParentIndex()
    for kind, rows in ((PROJECTS, projects), (NOTIFICATIONS, notifications)):
        parents.put_rows(
            kind, PARENT_ID, rows, PublicationStatus.PUBLISHED if kind in published else None
        )
    return parents


@pytest.mark.parametrize("kind", [PERIODS, DOCUMENTS], ids=repr)
@pytest.mark.parametrize(
    ("projects", "notifications", "partition"),
    [
        ([TRACK], [], "351"),
        ([TWIN], [], f"eagle-{PARENT_ID}"),
        ([TWIN, TRACK], [], "351"),
        ([], [NOTIFICATION], PARENT_ID),
        ([TRACK], [NOTIFICATION], PARENT_ID),
        ([TRACK], [NOTIFICATION | SEAL], "351"),
    ],
    ids=["Track", "Eagle only", "twins", "notification", "collision", "sealed notification"],
)
def test_resolve_parent_stored_candidates_select_demi_id(kind, projects, notifications, partition):
    parent = build_index(projects, notifications).resolve_parent(kind, CHILD).parent
    assert parent.build_placement(kind) == {"projectId": partition}


@pytest.mark.parametrize("reference", [PARENT_ID.upper(), {"_id": PARENT_ID, "name": "Populated"}])
def test_resolve_parent_populated_or_upper_case_reference_matches(reference):
    assert build_index([TRACK]).resolve_parent(PERIODS, {"project": reference}).parent.id == "351"


@pytest.mark.parametrize("reference", [None, "", {}, "351", "f" * 24])
def test_resolve_parent_unknown_reference_returns_no_parent(reference):
    resolution = build_index([TRACK]).resolve_parent(PERIODS, {"project": reference})
    assert (resolution.parent, resolution.publication_status) == (
        None,
        PublicationStatus.UNPUBLISHED,
    )


def test_resolve_parent_update_without_reference_is_published():
    assert (
        build_index().resolve_parent(UPDATES, {"project": None}).publication_status
        is PublicationStatus.PUBLISHED
    )


def test_resolve_parent_unmirrored_notification_does_not_select_project():
    resolution = build_index([TRACK], published=[NOTIFICATIONS]).resolve_parent(PERIODS, CHILD)
    assert (resolution.parent, resolution.publication_status) == (None, PublicationStatus.PUBLISHED)


def test_resolve_parent_sealed_parent_returns_sealed_status():
    resolution = build_index([TRACK | SEAL]).resolve_parent(PERIODS, CHILD)
    assert (resolution.parent, resolution.publication_status) == (None, PublicationStatus.SEALED)


def test_resolve_parent_compliance_level_without_seal_uses_eagle_acl():
    row = TRACK | {"read": ["compliance"], "sources": {"eagle": {"read": ["compliance", "public"]}}}
    assert build_index([row]).resolve_parent(PERIODS, CHILD).parent.get_acl_for(PERIODS) == [
        "public"
    ]


def test_get_acl_for_private_notification_limits_all_but_documents():
    parent = build_index(notifications=[NOTIFICATION]).resolve_parent(UPDATES, CHILD).parent
    kinds = (UPDATES, PERIODS, DOCUMENTS)

    assert list(map(parent.get_acl_for, kinds)) == [["staff"], ["staff"], None]
    assert list(map(parent.get_pushed_acl_for, kinds)) == [["staff"], None, None]


def test_resolve_parent_two_track_projects_keep_stored_parent():
    parents = build_index([TRACK, TRACK | {"id": "352"}])
    assert parents.resolve_parent(PERIODS, CHILD, {"id": ID, "projectId": "352"}).parent.id == "352"


def test_resolve_parent_moved_period_updates_comment_placement():
    parents = ParentIndex()
    for partition in ("351", PARENT_ID):
        parents.put_rows(
            PERIODS, ID, [{"id": ID, "projectId": partition}], PublicationStatus.PUBLISHED
        )
        parent = parents.resolve_parent(COMMENTS, {"period": ID}).parent
        assert parent.build_placement(COMMENTS) == {"periodId": ID, "projectId": partition}


@pytest.mark.parametrize(("project", "expected"), [(TRACK, False), (TWIN, True)])
def test_is_possible_takedown_narrow_document_depends_on_parent(project, expected):
    parent = build_index([project]).resolve_parent(DOCUMENTS, CHILD).parent
    assert is_possible_takedown(DOCUMENTS, {"read": ["staff"]}, CHILD, parent) is expected
