"""Access levels and their properties. The literal cases are in test_cases.py."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opslib.model.access import get_access_level, is_sealed, is_update_published
from opslib.model.kinds import COMMENTS, DOCUMENTS, UPDATES
from opslib.rules import access
from opslib.rules.access import compute_acl
from tests.rules.builders import NOW


def test_compute_cascade_acl_blank_roles_do_not_admit_staff():
    row = {"read": [], "sources": {"eagle": {"read": [" "]}}}
    assert access.compute_cascade_acl(COMMENTS, row, ["public"]) == ["sysadmin"]


def test_compute_cascade_acl_document_starts_from_own_acl():
    row = {"read": ["staff"], "ownRead": ["public"]}
    assert access.compute_cascade_acl(COMMENTS, row, ["public"]) == ["staff", "idir", "public"]


def test_access_level_without_seal_is_not_named_sealed():
    assert str(get_access_level(["compliance"])) == "compliance"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"read": ["compliance"], "sealedAt": "2026-01-01"}, True),
        ({"read": ["compliance"]}, False),
        ({"read": ["staff"], "sealedAt": "2026-01-01"}, False),
    ],
)
def test_is_sealed_requires_level_and_timestamp(row, expected):
    assert is_sealed(row) is expected


@pytest.mark.parametrize(
    ("status", "publish_date", "expected"),
    [
        (None, "2999-01-01T00:00:00.000Z", True),
        ("published", "2026-10-02T12:00:00.000Z", True),
        ("published", "2026-10-02T12:00:00.001Z", False),
        ("published", None, False),
        ("draft", "2020-01-01T00:00:00.000Z", False),
    ],
)
def test_is_update_published_requires_published_status_and_past_date(
    status, publish_date, expected
):
    assert is_update_published({"status": status, "publishDate": publish_date}, NOW) is expected


ROLE_LEVELS = {"team": 1, "staff": 2, "idir": 3, "public": 4}
roles = st.lists(
    st.sampled_from([*ROLE_LEVELS, "compliance", "sysadmin", "inspector", " "]), max_size=4
)
malformed_acls = st.sampled_from([None, "public", 4, {"public": True}, [None, 7, ["public"]]])
records = st.fixed_dictionaries(
    {},
    optional={
        "read": roles | malformed_acls,
        "isDeleted": st.booleans(),
        "active": st.booleans(),
        "status": st.sampled_from([None, "published"]),
    },
)


def get_level(read):
    return 0 if "compliance" in read else max([1, *(ROLE_LEVELS.get(role, 1) for role in read)])


@given(records, roles)
def test_compute_acl_any_record_never_exceeds_parent(record, parent_acl):
    stored = {**record, "sources": {"eagle": record}}
    assert get_level(compute_acl(DOCUMENTS, record, parent_acl)) <= get_level(parent_acl)
    assert get_level(compute_acl(UPDATES, record, parent_acl)) <= get_level(parent_acl)
    assert get_level(access.compute_cascade_acl(COMMENTS, stored, parent_acl)) <= get_level(
        parent_acl
    )


@given(records, st.none() | roles)
def test_compute_acl_private_or_deleted_record_is_not_public(record, parent_acl):
    is_public = isinstance(record.get("read"), list) and "public" in record["read"]
    assert (is_public and not record.get("isDeleted")) or get_level(
        compute_acl(DOCUMENTS, record, parent_acl)
    ) < 4


@given(records)
def test_compute_acl_any_record_is_never_sealed(record):
    assert "compliance" not in compute_acl(DOCUMENTS, record, None) + compute_acl(
        UPDATES, record, None
    )


@given(roles, roles)
def test_constrain_acl_returns_lower_level_and_is_idempotent(own_acl, parent_acl):
    acl = access.constrain_acl(own_acl, parent_acl)
    assert get_level(acl) == min(get_level(own_acl), get_level(parent_acl))
    assert access.constrain_acl(acl, parent_acl) == acl
