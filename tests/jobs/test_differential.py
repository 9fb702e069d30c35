"""Two ways to ask the same question give the same answer, on randomly mutated mirrors."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest

from opslib import Backfill, Reconcile, Repair, read_records, read_rows
from opslib.cli import main
from opslib.sandbox.environment import open_snapshot_sandbox
from opslib.sandbox.mongod import convert_to_bson
from tests.support import oracle, random_mutations
from tests.support.environment import get_drift
from tests.support.mirror_mutations import MirrorMutator
from tests.support.servers.mongo import create_scratch_collection
from tests.support.small_corpus import TINY, create_small_environment

SEEDS = random_mutations.SEEDS[::3]
SINGLE_KEY_COUNT = 6
LARGE_GROUP_SIZE = 55
"""Over the change limit of 50."""

CHILD_KINDS = ("documents", "commentPeriods", "comments")
KINDS = ("projects", "lists", "organizations", "notifications", "updates", *CHILD_KINDS)
RESULT_COLUMNS = ("kind", "finding", "action", "demi_access", "expected_access", "is_leak")


@pytest.fixture
def environment(create_environment):
    return create_small_environment(create_environment)


@pytest.fixture(params=SEEDS)
def mutator(request, environment):
    mutator = MirrorMutator(environment, request.param)
    mutator.inject_drift()
    print(*mutator.log, sep="\n")  # pytest shows it if the test fails
    return mutator


def get_results(run, keys=None):
    """Return the rows of findings.csv by id: all of them, or those of `keys`."""
    results = defaultdict(set)
    for row in run.findings.to_dict("records"):
        if keys is None or row["id"] in keys:
            results[row["id"]].add(tuple(row[column] for column in RESULT_COLUMNS))
    return dict(results)


def get_drifted_keys(run):
    return {key for _, _, key in get_drift(run)}


def get_leak_keys(run):
    return set(run.findings["id"][run.findings["is_leak"].astype(str).str.lower() == "true"])


def read_plan(run):
    """Return the action and the digest of each change in plan.jsonl, by kind and id."""
    _, *changes = map(json.loads, (run.folder.path / "plan.jsonl").read_text().splitlines())
    return {
        (change["kind"], change["id"]): (change["action"], change["digest"]) for change in changes
    }


def get_key(row):
    return row["eagleId"] if isinstance(row["eagleId"], str) else row["id"]


def is_eagle_id(key):
    return bool(re.fullmatch("[0-9a-f]{24}", key))


def list_records(environment):
    return [
        record for schema in oracle.CONTAINERS for record in environment.eagle.list_records(schema)
    ]


def list_keys(environment):
    """Return the key of every stored row and of every published record."""
    rows = (row for address, row in environment.take_snapshot().items() if address[0] != "chunks")
    record_ids = (record["_id"] for record in list_records(environment))
    published_ids = (key for key in record_ids if oracle.is_published(environment.eagle, key))
    return sorted({*map(get_key, rows), *published_ids})


def list_ancestor_keys(environment, keys):
    """Return the keys of the records and the rows above `keys`, on either side."""
    rows = [row for address, row in environment.take_snapshot().items() if address[0] != "chunks"]
    keys_by_row_id = {row["id"]: get_key(row) for row in rows}
    ancestor_keys, child_keys = set(), set(keys)
    while child_keys:
        parent_ids = {
            *(
                row.get("periodId", row.get("projectId"))
                for row in rows
                if get_key(row) in child_keys
            ),
            *(oracle.get_parent_id(environment.eagle.get_record(key) or {}) for key in child_keys),
        }
        child_keys = {keys_by_row_id.get(row_id, row_id) for row_id in parent_ids if row_id}
        ancestor_keys |= child_keys
    return ancestor_keys


def assert_reconcile_by_id_agrees_with_scan(environment, scan, keys):
    # A row is compared with its parent as the run would leave it, and --id does not select an
    # ancestor. So a batch includes the ancestors that have drift.
    drifted_keys = get_drifted_keys(scan)
    batch = sorted({*keys, *(list_ancestor_keys(environment, keys) & drifted_keys)})
    assert get_results(Reconcile.run(id=batch), batch) == get_results(scan, batch)


def test_reconcile_by_eagle_id_alone_agrees_with_scan(mutator):
    scan = Reconcile.run(comments=True)
    drifted_keys = sorted(get_drifted_keys(scan))
    mutator.random.shuffle(drifted_keys)
    keys = [*sorted(mutator.owned_leak_keys), *drifted_keys]

    assert len(drifted_keys) >= 3
    for key in list(filter(is_eagle_id, keys))[:SINGLE_KEY_COUNT]:
        assert_reconcile_by_id_agrees_with_scan(mutator.environment, scan, [key])


def test_reconcile_by_id_in_any_batch_agrees_with_scan(mutator):
    keys = list_keys(mutator.environment)
    mutator.random.shuffle(keys)
    scan = Reconcile.run(comments=True)

    assert len({finding for _, finding, _ in get_drift(scan)}) >= 3
    for batch in (list(filter(is_eagle_id, keys)), keys[0::3], keys[1::3], keys[2::3]):
        assert_reconcile_by_id_agrees_with_scan(mutator.environment, scan, batch)


def test_reconcile_of_owned_rows_under_private_parents_reports_leaks(mutator):
    keys = mutator.owned_leak_keys
    [eagle_id] = filter(is_eagle_id, keys)

    assert keys <= get_leak_keys(Reconcile.run(comments=True))
    assert eagle_id in get_leak_keys(Reconcile.run(id=eagle_id))


def is_over_limit(run):
    return "the limit" in run.result.verdict


def assert_live_run_agrees_with_dry_run(job, environment, **parameters):
    """Run `job` dry and then live. Return whether a change limit refused the live run."""
    before = environment.take_snapshot()
    dry_run = job.run(**parameters)
    plan = read_plan(dry_run)
    assert plan
    assert environment.take_snapshot() == before

    live_run = job.run(live=True, **parameters)

    assert is_over_limit(live_run) == is_over_limit(dry_run), live_run.result.verdict
    written = {
        (row.kind, row.id): row.action.removeprefix("done: ").partition(";")[0]
        for row in live_run.findings.itertuples()
        if row.action.startswith("done: ")
    }
    planned = {address: action for address, (action, _) in plan.items()}
    if not is_over_limit(live_run):
        assert written == planned
        assert environment.take_snapshot() != before
        return False
    assert live_run.result.exit_code == 3
    if job is Repair:
        assert (read_plan(live_run), environment.take_snapshot()) == (plan, before)
    else:  # a backfill writes the earlier stages, and the creates of the refused one
        assert written.items() < planned.items()
        assert read_plan(live_run).items() <= plan.items()
    return True


@pytest.mark.parametrize("job", [Backfill, Repair])
def test_live_run_on_random_drift_writes_plan_of_dry_run(mutator, job):
    flags = ("hide_unpublished", "allow_widen") if job is Repair else ()
    parameters = {flag: mutator.random.random() < 0.6 for flag in flags}

    assert_live_run_agrees_with_dry_run(job, mutator.environment, **parameters)


def narrow_comments(environment, period_id):
    for row in environment.list_rows("comments", periodId=period_id):
        environment.edit_row("comments", row["id"], read=["staff"])


def narrow_period_and_comments(environment, period_id):
    environment.edit_row("commentPeriods", period_id, read=["staff"])
    narrow_comments(environment, period_id)


def remove_period_and_narrow_comments(environment, period_id):
    environment.remove_row("commentPeriods", period_id)
    narrow_comments(environment, period_id)


def misfile_period(environment, period_id):
    environment.inject_id_collision()


def replace_comment_texts(environment, period_id):
    for record in environment.list_published("Comment", period=period_id):
        environment.eagle.update_record(record["_id"], comment="Redacted.")


@pytest.mark.parametrize("job", [Backfill, Repair])
@pytest.mark.parametrize(
    ("mutate", "is_refusal_expected"),
    [
        (narrow_comments, True),
        (replace_comment_texts, True),
        (narrow_period_and_comments, False),
        (misfile_period, False),
        (remove_period_and_narrow_comments, None),  # either answer, if both runs give it
    ],
)
def test_live_run_on_large_group_is_refused_only_if_dry_run_says_so(
    create_environment, job, mutate, is_refusal_expected
):
    shape = replace(TINY, comments=LARGE_GROUP_SIZE * 2, largest_period=LARGE_GROUP_SIZE)
    environment = create_environment(shape=shape).seed_mirror()
    notification_id = environment.list_published("ProjectNotification")[0]["_id"]
    [period] = environment.list_published("CommentPeriod", project=notification_id)
    assert len(environment.list_rows("comments", periodId=period["_id"])) > 50
    mutate(environment, period["_id"])

    is_refused = assert_live_run_agrees_with_dry_run(job, environment)

    assert is_refusal_expected in (is_refused, None)


def test_repair_from_run_agrees_with_ids_file_of_its_findings(mutator):
    scan = Reconcile.run(comments=True)
    Path("ids.txt").write_text("".join(f"{key}\n" for key in sorted(get_drifted_keys(scan))))

    from_run = Repair.run(from_run=scan.result.run, hide_unpublished=True)
    from_file = Repair.run(ids_file="ids.txt", hide_unpublished=True)

    assert len({action for action, _ in read_plan(from_run).values()}) >= 3
    assert read_plan(from_file) == read_plan(from_run)
    assert get_drift(from_file) == get_drift(from_run)
    assert get_drift(from_run) >= get_drift(scan)


def test_snapshot_agrees_with_mirror_and_source(mutator):
    expected = Repair.run(hide_unpublished=True)

    assert main(["snapshot", "all.snapshot"]) == 0

    for kind in KINDS:
        for read_frame in (read_rows, read_records):
            assert read_frame(kind, snapshot="all.snapshot").equals(read_frame(kind))
    with open_snapshot_sandbox(Path("all.snapshot")) as sandbox, sandbox.patch_environment():
        actual = Repair.run(hide_unpublished=True)
        actual_plan = read_plan(actual)  # the sandbox deletes its runs
    assert len(read_plan(expected)) >= 3
    assert (get_results(actual), actual_plan) == (get_results(expected), read_plan(expected))


def test_project_snapshot_agrees_with_project_reconcile(mutator):
    project_id = mutator.orphan_comment["projectId"]
    expected = Reconcile.run(project=project_id)

    assert main(["snapshot", "project.snapshot", "--project", project_id]) == 0

    with open_snapshot_sandbox(Path("project.snapshot")) as sandbox, sandbox.patch_environment():
        actual = Reconcile.run(project=project_id)
    assert mutator.orphan_comment["id"] in get_results(expected)
    assert get_results(actual) == get_results(expected)


def test_read_rows_of_project_agrees_with_project_reconcile(mutator):
    environment, project_id = mutator.environment, mutator.orphan_comment["projectId"]
    # An owned leak is under another project than the mirrored row that has its key.
    scan_keys = get_drifted_keys(Reconcile.run(comments=True)) - mutator.owned_leak_keys
    project_keys = set(get_results(Reconcile.run(project=project_id)))

    frames = [read_rows(kind, project_id) for kind in CHILD_KINDS]

    keys = {get_key(row) for frame in frames for row in frame.to_dict("records")}
    stored_keys = {
        get_key(row)
        for kind in CHILD_KINDS
        for row in environment.list_rows(kind, projectId=project_id)
    }
    assert mutator.orphan_comment["id"] in project_keys
    assert project_keys & stored_keys <= keys
    assert keys & scan_keys <= project_keys


def test_mongodb_source_agrees_with_api_source(mutator, mongod, monkeypatch):
    environment = mutator.environment
    api_run = Repair.run(hide_unpublished=True)

    documents = convert_to_bson(list_records(environment))
    with create_scratch_collection(mongod, documents) as (uri, _):
        monkeypatch.setenv("OPSLIB_SOURCE", "mongodb")
        monkeypatch.setenv("MONGODB_URI", uri)
        mongodb_run = Repair.run(hide_unpublished=True)

    # Under an owned parent that Eagle does not publish, only MongoDB shows a child's own access.
    held_keys = api_run.findings.query("finding == 'held'")["id"]
    unknown_keys = {
        key
        for key in held_keys
        if is_eagle_id(key) and not oracle.is_published(environment.eagle, key)
    }
    keys = {*get_results(api_run), *get_results(mongodb_run)} - unknown_keys
    # Below an unpublished ancestor, only MongoDB marks a hide as the record's own.
    gated_keys = set(api_run.findings.query("detail == 'an ancestor is unpublished or gone'")["id"])
    api_plan, mongodb_plan = (
        {
            address: change[0] if address[1] in gated_keys else change
            for address, change in read_plan(run).items()
            if address[1] in keys
        }
        for run in (api_run, mongodb_run)
    )
    assert len(api_plan) >= 3
    assert get_results(mongodb_run, keys) == get_results(api_run, keys)
    assert mongodb_plan == api_plan
