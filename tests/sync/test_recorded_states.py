"""A reconcile and a repair on each state that DEMI's own code left in the mirror.

The expectations follow from DEMI's recorded anonymous reads and from the safety rules. A row is
named by its kind and the last digit of its id. To save time, the states of one case share a mirror,
each with its own ids.
"""

import json
import re
from itertools import groupby

import pytest
from nbformat.v4 import new_notebook

from opslib import Reconcile, Repair
from tests.support.environment import import_rows
from tests.support.recorded_demi import READ_PHASES, WRITE_STEPS, read_stored_rows
from tests.support.small_corpus import TINY

LEAK = "leak"
"""`is_leak` is true, under any finding."""
GATED = LEAK
"""An Update whose own ACL is public, and that only DEMI's check of its parent hides."""
ACL, MISFILED, MISSING, PENDING = (
    "aclMismatch",
    "misfiledParent",
    "eagleOnly",
    "parentFieldsPending",
)

PUBLIC, PRIVATE, UNCHANGED = "public", "private", "unchanged"
"""The row after a repair: written and public, written and not public, or not written."""

_HIDE = (LEAK, PRIVATE)
_RESTORE = (ACL, PUBLIC)
_POSSIBLE_TAKEDOWN = (ACL, UNCHANGED)
_PUBLIC_RESTAMP = {"document1": (PENDING, PUBLIC)}
_PRIVATE_RESTAMP = {"document1": (PENDING, PRIVATE)}
_NOTIFICATION_LEAKS = {"period2": _HIDE, "comment2": _HIDE}
_PRIVATE_NOTIFICATION_LEAKS = {"period4": _HIDE, "comment4": _HIDE}
_NARROWED_DOCUMENT = _PRIVATE_NOTIFICATION_LEAKS | {"document7": _POSSIBLE_TAKEDOWN}

EXPECTATIONS = {
    "push_edits_and_deletes": {
        (2, 3, 4, 5): {"organization1": _HIDE},
        (6, 7): {"organization1": _HIDE, **_PRIVATE_RESTAMP},
    },
    "push_unpublishes_and_republishes_project": {(0,): _PRIVATE_RESTAMP, (2,): _PUBLIC_RESTAMP},
    "push_unpublishes_notification": {(0,): {**_NOTIFICATION_LEAKS, "update2": (GATED, PRIVATE)}},
    # DEMI leaves the old projectId in the comments of a period that it moves.
    "push_moves_period": {(0, 1): {"comment1": (MISFILED, PUBLIC)}},
    "push_moves_document": {(0,): _PUBLIC_RESTAMP},
    "push_changes_document_read_then_chunks_settle": {
        (0,): _PRIVATE_RESTAMP,
        (2,): _PUBLIC_RESTAMP,
    },
    # No job reads the chunks of a document without the flag, so steps 1 and 2 have no finding.
    "push_does_not_repair_chunks_after_direct_widen": {(0,): {"document1": _HIDE}},
    "staff_edit_unpublish_republish_project": {(1, 2): _PRIVATE_RESTAMP, (3, 4): _PUBLIC_RESTAMP},
    "staff_edit_unpublish_republish_notification": {(1, 2): _NOTIFICATION_LEAKS},
    "staff_edit_unpublish_republish_comment": {(5,): {"comment1": (LEAK, UNCHANGED)}},
    "staff_edit_unpublish_republish_document": {(4, 5): {"document1": (LEAK, UNCHANGED)}},
    "staff_level_change_takes_over_eagle_document": {(2,): _PRIVATE_RESTAMP},
    "staff_publish_update_with_image": {(3,): {"document2": (PENDING, PRIVATE)}},
    "staff_publish_project_after_direct_hide": {
        (0,): {
            "project1": _POSSIBLE_TAKEDOWN,
            **dict.fromkeys(("period1", "document1", "document4"), _HIDE),
        },
        (1,): {"project1": _POSSIBLE_TAKEDOWN, "period1": _HIDE, "document4": _HIDE},
        (2,): {"project1": _POSSIBLE_TAKEDOWN, "period1": _HIDE},
        (3,): {"project1": _POSSIBLE_TAKEDOWN},
        (4,): {
            "period1": _RESTORE,
            "document1": _POSSIBLE_TAKEDOWN,
            "document4": (PENDING, PUBLIC),
        },
    },
    # The recorded `opslibHidden` lacks the access that was written, so it is void.
    "push_onto_narrowed_project": {(0,): {"project1": _POSSIBLE_TAKEDOWN}},
    "push_onto_narrowed_organization": {(0, 1, 3): {"organization1": _RESTORE}},
    "push_onto_narrowed_notification": {(0,): {"notification1": _RESTORE}},
    "push_onto_narrowed_update": {(0,): {"update1": _RESTORE}},
    "push_onto_narrowed_period": {(0,): {"period1": _RESTORE}},
    "push_onto_narrowed_comment": {(0,): {"comment1": _RESTORE}},
    "push_onto_narrowed_document": {
        (0,): {"document1": _POSSIBLE_TAKEDOWN},
        (1,): _PUBLIC_RESTAMP,
        (2, 3, 4, 5): _PRIVATE_RESTAMP,
    },
    "reads": {
        ("initial",): _PRIVATE_NOTIFICATION_LEAKS,
        ("narrowed_before_indexer", "narrowed_after_indexer"): _NARROWED_DOCUMENT,
        ("deleted_after_indexer",): _NARROWED_DOCUMENT | {"document6": (MISSING, PUBLIC)},
        ("project_narrowed_before_indexer",): {
            **_PRIVATE_NOTIFICATION_LEAKS,
            **dict.fromkeys(("period1", "comment1", "comment2", "document1", "document2"), _HIDE),
            "project1": _POSSIBLE_TAKEDOWN,
            "document6": (MISSING, PRIVATE),
            "update1": (GATED, PRIVATE),
            **dict.fromkeys(("update2", "update3"), (ACL, PRIVATE)),
        },
    },
}
"""By case and step: each wrong row's finding, and its state after a repair. Others are right."""

NOUNS = {
    "6daa": "project",
    "6dab": "list",
    "6dac": "organization",
    "6dad": "notification",
    "6daf": "update",
    "6dba": "period",
    "6dbb": "comment",
    "6dbc": "document",
}
PASSIVE_FINDINGS = ("held", "hidden", "trackOnly", "unresolvedParent")
REPAIRABLE_FIELDS = {
    "opslibHidden",
    "read",
    "isPublished",
    "ownRead",
    "parentFieldsPending",
    "parentFieldsPendingAt",
}
"""What a repair may change in a row that DEMI owns."""


def get_case_name(state):
    return state.name.partition("-")[0]


CASES = {
    **{name: list(states) for name, states in groupby(WRITE_STEPS, get_case_name)},
    **{state.name: [state] for state in READ_PHASES},
}


def add_index_to_ids(value, index):
    """Return `value` with `index` in each Eagle id, UUID and Track id."""
    text = re.sub(r"\b(6d[ab][a-f]|0000)00(?=0{17}|00-)", rf"\g<1>{index:02}", json.dumps(value))
    return json.loads(re.sub(r"\b101\b", f"{index + 1}01", text))


def get_row_name(key):
    """Return the index of the row's state, and its name."""
    return int(key[4:6]), NOUNS.get(key[:4], "created in DEMI ") + key[-1]


def get_expectation(states):
    return {
        (index, name): expected
        for index, state in enumerate(states)
        for steps, rows in EXPECTATIONS.get(get_case_name(state), {}).items()
        if state.name.partition("-")[2] in map(str, steps)
        for name, expected in rows.items()
    }


def load_states(environment, states):
    for record in environment.records:
        environment.eagle.delete_record(record["_id"])
    rows = []
    for index, state in enumerate(states):
        for record in add_index_to_ids(list(state.records.values()), index):
            environment.eagle.put_record(record)
        rows += add_index_to_ids([(key[0], row) for key, row in state.rows_after.items()], index)
    import_rows(environment.store, rows)


def get_problems(run):
    findings = run.findings
    findings = findings[findings["is_leak"] | ~findings["finding"].isin(PASSIVE_FINDINGS)]
    problems = {}
    for row in findings.itertuples():
        problems.setdefault(get_row_name(row.id), set()).add(LEAK if row.is_leak else row.finding)
    return {name: {LEAK} if LEAK in found else found for name, found in problems.items()}


def assert_staff_content_kept(before, after):
    for address, row in before.items():
        if row.get("sourceSystem") == "demi" or "demiOwnedAt" in row:
            changed = {
                key for key in row | after[address] if row.get(key) != after[address].get(key)
            }
            assert changed <= REPAIRABLE_FIELDS


def assert_chunks_follow(document, rows):
    assert not document.get("parentFieldsPending")
    for (container, document_id, _), chunk in rows.items():
        if (container, document_id) == ("chunks", document["id"]):
            assert (chunk["read"], chunk["projectId"]) == (document["read"], document["projectId"])


@pytest.mark.parametrize("case_name", CASES)
def test_jobs_on_recorded_states_report_and_repair_only_what_is_wrong(
    create_environment, monkeypatch, case_name
):
    monkeypatch.setattr("opslib.jobs.base.Job._build_notebook", lambda _: new_notebook())
    environment = create_environment(shape=TINY)
    load_states(environment, CASES[case_name])
    before, expectation = read_stored_rows(environment.store), get_expectation(CASES[case_name])

    reconcile = Reconcile.run(comments=True)
    Repair.run(live=True, hide_unpublished=True)

    assert get_problems(reconcile) == {name: {found} for name, (found, _) in expectation.items()}
    assert reconcile.result.exit_code == (3 if expectation else 0)
    after = read_stored_rows(environment.store)
    assert before.keys() <= after.keys()
    written = [
        row
        for address, row in after.items()
        if address[0] != "chunks" and row != before.get(address)
    ]
    assert {
        get_row_name(row["eagleId"] or row["id"]): PUBLIC if "public" in row["read"] else PRIVATE
        for row in written
    } == {name: result for name, (_, result) in expectation.items() if result != UNCHANGED}
    assert_staff_content_kept(before, after)
    for row in written:
        assert_chunks_follow(row, after)
