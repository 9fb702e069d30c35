"""A takedown, against the fake public API."""

import random
from contextlib import suppress

import pytest

from opslib import Backfill, Doctor, Investigate, Reconcile, Repair, Takedown, Undo, UsageError
from opslib.model.kinds import CONTAINERS
from tests.support import oracle, staff_writes
from tests.support.clock import FakeClock
from tests.support.environment import (
    PRIVATE,
    PUBLIC,
    get_commands,
    get_drift,
    get_findings,
    get_written_ids,
)
from tests.support.in_process import run_cli_in_process
from tests.support.public_api import serve_public_api
from tests.support.random_mutations import SEEDS, RandomMutator
from tests.support.small_corpus import create_small_environment

LIVE = {"ticket": "OPS-1", "live": True}


@pytest.fixture
def environment(create_environment):
    return create_small_environment(create_environment)


@pytest.fixture
def public_api(environment, monkeypatch):
    with serve_public_api(environment.store, monkeypatch) as api:
        yield api


def take_down(record_id, **parameters):
    return Takedown.run(record_id=record_id, clock=FakeClock(), **LIVE | parameters)


def add_attachment(environment):
    """Return the ids of a published comment and of the document that it lists."""
    comment_id, document_id = (
        environment.list_published("Comment")[0]["_id"],
        environment.get_document()["_id"],
    )
    environment.push_record(comment_id, seconds_ago=600, documents=[document_id])
    return comment_id, document_id


def test_takedown_comment_that_eagle_unpublished_hides_it_and_its_attachment(environment):
    comment_id, document_id = add_attachment(environment)
    environment.eagle.update_record(comment_id, read=PRIVATE)
    before = environment.take_snapshot()

    run = take_down(comment_id)

    assert run.result.verdict == (
        f"COMPLETE: the takedown of comment {comment_id}. It hid 1 document and 1 comment. No row "
        "is public, and no push can reopen one. The public site was not checked: DEMI_PUBLIC_BASE "
        "is not set. Search and caches may show them for about 11 more minutes."
    )
    assert (run.result.exit_code, run.result.parameters["reason"]) == (0, "OPS-1")
    assert get_written_ids(before, environment.take_snapshot()) == {comment_id, document_id}
    document, comment = (
        environment.get_row("documents", document_id),
        environment.get_row("comments", comment_id),
    )
    assert (document["read"], document["ownRead"], comment["read"]) == (["staff"],) * 3
    assert (bool(document["levelHeldAt"]), comment["opslibHeld"]) == (True, {"version": 1})
    record = repr(run.describe_incident())
    assert "Leak 1 of 1" in record
    assert f"fixed by {run.result.run}" in record
    assert (
        f"/demi-search/documents/{document_id} '/demi-search/documents/{document_id}/*'" in record
    )


def test_takedown_dry_run_writes_nothing_and_exits_3(environment, public_api):
    key, before = environment.get_document()["_id"], environment.take_snapshot()

    run = take_down(key, live=False)

    assert (run.result.exit_code, environment.take_snapshot()) == (3, before)
    assert run.result.verdict == (
        f"DRY RUN: the takedown of document {key}. The public site serves document {key}. "
        "It would hide 1 document."
    )
    assert get_commands(run) == [f"opslib takedown {key} --ticket OPS-1 --live"]


def test_takedown_comment_that_eagle_publishes_exits_3_until_it_is_unpublished(
    environment, public_api
):
    key = environment.list_published("Comment")[0]["_id"]

    run = take_down(key)

    assert (run.result.exit_code, public_api.is_served("comments", key)) == (3, False)
    assert run.result.verdict == (
        f"NOT COMPLETE: the takedown of comment {key}. Eagle still publishes comment {key}, and "
        "its next push will show it again. It hid 1 comment."
    )
    assert run.result.next_steps[0].what == f"Have Eagle's staff unpublish {key} in Eagle."
    assert take_down(key).result.exit_code == 3
    environment.push_record(key, read=PRIVATE)
    assert take_down(key).result.verdict.endswith("The public site serves none of it.")


def test_takedown_document_that_search_lists_exits_3_until_indexer_runs(environment, public_api):
    key = environment.get_document()["_id"]

    run = take_down(key)

    assert run.result.exit_code == 3
    assert f"Search still lists document {key}" in run.result.verdict
    assert get_commands(run)[0] == f"opslib takedown {key} --wait 15m --ticket OPS-1 --live"
    assert (
        "The row is private, and search still lists it."
        in Investigate.run(id=key, clock=FakeClock()).result.verdict
    )
    search_count = 0

    def index_at_third_search(request):
        nonlocal search_count
        search_count += request.path.endswith("/search")
        if search_count == 3:
            public_api.run_indexer()

    public_api.intercept, before = index_at_third_search, environment.take_snapshot()
    rerun = take_down(key, wait="15m")
    assert (rerun.result.exit_code, search_count, environment.take_snapshot()) == (0, 3, before)


def test_takedown_public_site_that_answers_404_to_everything_exits_3(environment, public_api):
    public_api.intercept = lambda request: ("Not found", 404)
    key = environment.get_document()["_id"]

    run = take_down(key)

    assert run.result.exit_code == 3
    assert f"It is unknown whether the public site serves document {key}" in run.result.verdict
    assert "Problems with: the public site" in run_cli_in_process("doctor").stdout


def test_doctor_public_site_that_serves_rows_passes(public_api):
    checks = Doctor.run(clock=FakeClock()).check_mirror()

    assert checks.results[-1].detail == "11 of 11 routes serve a public row"


def test_takedown_private_parent_only_records_hold_and_widens_nothing(environment):
    notification_id = environment.inject_id_collision()
    [period] = environment.list_published("CommentPeriod", project=notification_id)
    before = environment.get_row("commentPeriods", period["_id"])
    assert "public" not in before["read"]
    snapshot = environment.take_snapshot()

    run = take_down(period["_id"])

    assert get_written_ids(snapshot, environment.take_snapshot()) == {period["_id"]}
    assert environment.get_row("commentPeriods", period["_id"])["read"] == before["read"]
    assert "It held 1 comment period." in run.result.verdict


@pytest.mark.parametrize("schema", list(oracle.CONTAINERS))
def test_jobs_held_record_is_no_drift_and_only_undo_with_allow_widen_releases_it(
    environment, schema
):
    key = environment.list_published(schema)[0]["_id"]
    original = environment.take_snapshot()
    takedown = take_down(key)
    held = environment.take_snapshot()
    assert not oracle.MirrorSnapshot(held).is_public(key)

    reconcile = Reconcile.run(comments=True)
    Backfill.run(live=True)
    Repair.run(live=True, allow_widen=True)
    Undo.run(run_id=takedown.result.run, live=True)

    assert (get_drift(reconcile), environment.take_snapshot()) == (set(), held)
    assert ("held", key) in {row[1:] for row in get_findings(reconcile)}
    assert Undo.run(run_id=takedown.result.run, live=True, allow_widen=True).result.exit_code == 0
    assert {address: row.get("read") for address, row in environment.take_snapshot().items()} == {
        address: row.get("read") for address, row in original.items()
    }
    assert Reconcile.run(comments=True).findings.query("finding == 'held'").empty


def test_reconcile_suspected_takedown_offers_command_that_ends_the_alert(environment):
    key = environment.get_document()["_id"]
    environment.edit_row("documents", key, read=["staff"], ownRead=["staff"])
    steps = Reconcile.run().result.next_steps
    assert [(step.command, step.is_alternative) for step in steps] == [
        (f"opslib repair --id {key} --allow-widen", False),
        (f"opslib takedown {key}", True),
    ]

    run = take_down(key)

    assert (run.result.exit_code, Reconcile.run().result.exit_code) == (0, 0)
    assert Undo.run(run_id=run.result.run, live=True).result.exit_code == 3


def test_takedown_comment_that_demi_owns_stays_private_after_push_and_cascade(environment):
    comment = environment.list_published("Comment")[0]
    staff_writes.edit_content(environment.demi, "comments", comment["_id"])

    run = take_down(comment["_id"])
    environment.push_record(comment["_id"])
    environment.push_record(comment["period"], read=PRIVATE)
    environment.push_record(comment["period"], read=PUBLIC)
    Repair.run(live=True)

    assert (run.result.exit_code, environment.get_row("comments", comment["_id"])["read"]) == (
        0,
        ["staff"],
    )


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"ticket": None}, "needs --ticket"),
        ({"record_id": None}, "give the record's id"),
        ({"record_id": "f" * 24}, "Neither the mirror nor Eagle"),
        ({"wait": "15"}, "90s or 15m"),
        ({"wait": "15m"}, "needs DEMI_PUBLIC_BASE"),
    ],
)
def test_takedown_invalid_parameters_write_nothing(environment, parameters, message):
    before = environment.take_snapshot()

    with pytest.raises(UsageError, match=message):
        take_down(**{"record_id": environment.get_document()["_id"]} | parameters)

    assert environment.take_snapshot() == before


def list_covered_rows(snapshot, container, row):
    """Return the container and id of `row`, its descendants and its comments' attachments."""
    rows = [(address[0], stored) for address, stored in snapshot.items() if address[0] != "chunks"]
    covered = [(container, row)]
    if container in ("projects", "notifications"):
        covered += [
            (c, r)
            for c, r in rows
            if c in ("documents", "commentPeriods") and r["projectId"] == row["id"]
        ]
        is_shadowed = container == "projects" and any(
            c == "notifications" and r["id"] == row["eagleId"] for c, r in rows
        )
        covered += [
            (c, r)
            for c, r in rows
            if c == "updates"
            and not is_shadowed
            and r["projectId"]
            and r["projectId"] == row["eagleId"]
        ]
    period_ids = {r["id"] for c, r in covered if c == "commentPeriods"}
    covered += [(c, r) for c, r in rows if c == "comments" and r["periodId"] in period_ids]
    attachments = {
        ("documents", key)
        for c, r in covered
        if c == "comments"
        for key in r.get("documents") or ()
    }
    return {(c, r["id"]) for c, r in covered} | attachments


@pytest.mark.parametrize("seed", SEEDS)
def test_takedown_random_record_widens_nothing_and_exit_0_survives_pushes(
    create_environment, monkeypatch, seed
):
    environment = create_small_environment(create_environment, seed=seed)
    add_attachment(environment)
    mutator, generator = RandomMutator(environment, seed), random.Random(seed)
    mutator.inject_drift()
    container = generator.choice([name for name in CONTAINERS if name != "chunks"])
    target = generator.choice(environment.list_rows(container))
    if generator.random() < 0.6:
        with suppress(KeyError):
            environment.eagle.update_record(target["eagleId"], read=PRIVATE)
    before = environment.take_snapshot()
    covered = list_covered_rows(before, container, target)

    with serve_public_api(environment.store, monkeypatch) as api:
        environment.pushes.search_index = api.index
        api.intercept = lambda request: api.run_indexer()
        run = take_down(target["id"])
        print(*mutator.log, container, target["id"], run.result.verdict, sep="\n")
        after = environment.take_snapshot()
        assert after.keys() == before.keys()
        for address, row in after.items():
            changed = {name for name in row if row[name] != before[address].get(name)}
            assert "public" not in row["read"] or not changed or address[0] == "chunks"
            assert changed.isdisjoint(oracle.TEXT_FIELDS.values())
        assert [item for item in covered if api.is_served(*item)] == []
        if run.result.exit_code != 0:
            assert run.result.verdict.startswith("NOT COMPLETE")
            return
        record_ids = [
            r["_id"]
            for name in oracle.CONTAINERS
            if name != "List"
            for r in environment.eagle.list_records(name)
        ]
        for record_id in generator.sample(record_ids, len(record_ids)):
            environment.push_record(record_id)
        api.run_indexer()
        assert [item for item in covered if api.is_served(*item)] == []
