"""The literal cases for both versions of DEMI.

A model derived them from DEMI's source; none was captured from a live service. Those with
`origin: ran` are the output of DEMI's own functions. The cases that need a comparison are in
tests/sync/test_comparator.py, and those about a push in tests/sandbox/test_fake_demi.py.
"""

from datetime import datetime

import pytest

from opslib.model.access import get_access_level, get_level_acl
from opslib.model.kinds import (
    COMMENTS,
    DOCUMENTS,
    KINDS,
    NOTIFICATIONS,
    PERIODS,
    PROJECTS,
    UPDATES,
)
from opslib.model.rows import is_created_in_demi, is_taken_over
from opslib.rules import access, legacy
from opslib.rules.access import compute_acl
from opslib.rules.legacy import is_accepted_acl
from opslib.rules.parents import build_parent_entries, build_parent_entry
from opslib.rules.rows import build_row
from opslib.rules.takedowns import cap_row_access
from opslib.rules.text import remove_control_characters, strip_markup
from tests.rules.builders import NOW
from tests.rules.cases import parametrize_current_cases, parametrize_runbook_cases

PARENT_KINDS = {"project": PROJECTS, "notification": NOTIFICATIONS, "period": PERIODS}


def compute_case_cascade_acl(source_acl, case):
    row = {"read": case["storedRead"], "sources": {"eagle": {"read": source_acl}}}
    return access.compute_cascade_acl(
        COMMENTS, row | {"isDeleted": case["isDeleted"]}, case["parentRead"]
    )


def get_project_owner(row):
    return "owned" if is_taken_over(row) else "native" if is_created_in_demi(row) else "mirrored"


def cascade_project_acl(case):
    row = cap_row_access(KINDS[case["kind"]], case["row"], case["projectRead"])
    return {"read": row["read"], "isPublished": row["isPublished"]}


CURRENT_RULES = {
    "seedAcl": lambda case: access.compute_own_acl(case["read"]),
    "constrain": lambda case: access.constrain_acl(case["own"], case["cap"]),
    "sameAccess": lambda case: (
        access.compare_access(case["a"], case["b"]) is access.AccessChange.SAME
    ),
    "updateRead": lambda case: compute_acl(UPDATES, case["record"], case["parentRead"]),
    "cascadeRead": lambda case: compute_case_cascade_acl(case["sourceRead"], case),
    "clean": lambda case: remove_control_characters(case["value"]),
    "imageText": lambda case: strip_markup(case["value"]),
    "pickProject": lambda case: build_parent_entries(PROJECTS, case["rows"])[0].id,
    "projectOwner": lambda case: get_project_owner(case["row"]),
    "projectCascade": cascade_project_acl,
}
RUNBOOK_RULES = {
    "seedAcl": lambda case: legacy.compute_legacy_own_acl(case["read"]),
    "constrain": lambda case: legacy.constrain_legacy_acl(case["own"], case["cap"]),
    "updateRead": lambda case: legacy.compute_legacy_acl(
        UPDATES, case["record"], case["parentRead"]
    ),
}


@parametrize_current_cases(*CURRENT_RULES)
def test_rule_current_case_returns_expected_value(case):
    assert CURRENT_RULES[case["rule"]](case["input"]) == case["expected"]


@parametrize_current_cases(*RUNBOOK_RULES)
def test_runbook_rule_current_case_returns_runbook_value(case):
    assert RUNBOOK_RULES[case["rule"]](case["input"]) == case.get("runbookEra", case["expected"])


@parametrize_current_cases("row")
def test_build_row_current_case_returns_expected_row(case):
    inputs = case["input"]
    kind, record, stored = KINDS[inputs["kind"]], inputs["record"], inputs["stored"]
    parent = inputs["parent"] and build_parent_entry(
        PARENT_KINDS[inputs["parent"].get("kind", "period")], inputs["parent"]
    )
    acl = compute_acl(kind, record, parent and parent.get_acl_for(kind))
    row = build_row(
        kind,
        record,
        # The caller decides the ACL, and never widens a held row.
        read=stored["read"] if stored and "levelHeldAt" in stored else acl,
        placement=parent.build_placement(kind) if parent else {},
        stored=stored,
        labels=inputs.get("labels", {}),
        now=datetime.fromisoformat(inputs["now"]) if "now" in inputs else NOW,
    )
    # A case shows the row before the claim, which opslib makes in the same write.
    if row.get("notifiedBy") == "backfill":
        row |= {"notifiedAt": None, "notifiedBy": None}
    assert row == case["expected"]


@parametrize_runbook_cases("levelOfRead")
def test_get_access_level_runbook_case_returns_expected_level(case):
    assert get_access_level(case["input"]["read"]) == case["expected"]


@parametrize_runbook_cases("readForLevel")
def test_get_level_acl_runbook_case_returns_acl_or_raises(case):
    if case["expected"] == {"error": True}:
        with pytest.raises(ValueError, match="AccessLevel"):
            get_level_acl(case["input"]["level"])
    else:
        assert get_level_acl(case["input"]["level"]) == case["expected"]


@parametrize_runbook_cases("seedAcl", "constrainToProject")
def test_runbook_rule_runbook_case_returns_expected_acl(case):
    rule = case["fn"].removesuffix("ToProject")
    assert RUNBOOK_RULES[rule](case["input"]) == case["expected"]


@parametrize_runbook_cases("childRead")
def test_is_accepted_acl_runbook_child_is_accepted(case):
    inputs = case["input"]
    parent_row = {"id": "1", "read": inputs["parentRead"]}
    parent = build_parent_entry(PARENT_KINDS[inputs["parentKind"]], parent_row)
    record = {"read": inputs["eagleRead"], "isDeleted": inputs["isDeleted"]}
    for kind in [COMMENTS] if parent.kind is PERIODS else [DOCUMENTS, PERIODS]:
        parent_acl = parent.get_pushed_acl_for(kind)
        assert legacy.compute_legacy_acl(kind, record, parent_acl) == case["expected"]
        assert is_accepted_acl(kind, case["expected"], record, parent_acl)


@parametrize_runbook_cases("updateRead")
def test_is_accepted_acl_runbook_update_is_accepted_unless_wrongly_hidden(case):
    record, parent, parent_acl = case["input"]["doc"], case["input"]["parent"], None
    if parent is not None:
        row = {"id": "1", "sources": {"eagle": {"read": parent.get("eagleRead")}}} | parent
        parent_acl = build_parent_entry(PROJECTS, row).get_acl_for(UPDATES)
    assert legacy.compute_legacy_acl(UPDATES, record, parent_acl) == case["expected"]
    is_wrongly_hidden = (
        record.get("status") is not None
        and not record.get("read")
        and "public" in (parent_acl or ())
    )
    assert is_accepted_acl(UPDATES, case["expected"], record, parent_acl) is not is_wrongly_hidden


@parametrize_runbook_cases("cascadeRead")
def test_compute_cascade_acl_runbook_case_returns_expected_acl(case):
    assert compute_case_cascade_acl(case["input"]["eagleRead"], case["input"]) == case["expected"]
