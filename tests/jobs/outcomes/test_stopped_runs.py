"""A job that is stopped at a random write reports what the store holds, and can be resumed."""

import os
import re
from collections import Counter
from contextlib import suppress

import pytest

from opslib import Backfill, OpsError, Repair, Repush, Undo
from opslib.common.clock import Clock
from opslib.sandbox.rate_limit import FixedWindowLimiter
from tests.support import oracle, random_mutations
from tests.support.crash_injection import restore_rows
from tests.support.fake_demi import create_app
from tests.support.fake_gateway import KEY
from tests.support.in_process import run_cli_in_process
from tests.support.mirror_mutations import MirrorMutator
from tests.support.mongo_source import copy_to_mongodb
from tests.support.outcome_oracle import (
    NOUNS,
    find_drift,
    find_leaks,
    find_pushed_keys,
    find_undetectable_chunk_faults,
    find_written_records,
    get_key,
)
from tests.support.run_output import RunOutput, list_next_commands, run_command
from tests.support.servers.wsgi import serve_on_pooled_server
from tests.support.small_corpus import create_small_environment
from tests.support.undo import get_content
from tests.support.write_faults import (
    FAULTS,
    SIGNALS,
    FaultyPushHandler,
    FaultyStore,
    WriteFault,
    use_default_signal_handlers,
)

SEEDS = random_mutations.SEEDS if "OPSLIB_TEST_SEEDS" in os.environ else (6, 9)
"""A seed also selects the fault: by default SIGTERM, and a lost response."""
MAX_COMMAND_COUNT = 12
PUSH_SCHEMAS = {"document": "Document", "commentPeriod": "CommentPeriod", "comment": "Comment"}

pytestmark = pytest.mark.parametrize("seed", SEEDS)


@pytest.fixture
def environment(create_environment):
    return create_small_environment(create_environment)


@pytest.fixture
def random(environment, seed):
    """The generator that has drifted the mirror."""
    mutator = MirrorMutator(environment, seed)
    mutator.inject_drift()
    # The orphan is a copy of another comment's row, so its record names that comment's period.
    orphan = mutator.orphan_comment
    record = orphan["sources"]["eagle"] | {"_id": orphan["id"], "period": orphan["periodId"]}
    environment.edit_row("comments", orphan["id"], sources={"eagle": record})
    # No job reads chunks to find drift.
    for document_id in find_undetectable_chunk_faults(environment.take_snapshot()):
        for chunk in environment.list_rows("chunks", documentId=document_id):
            environment.remove_row("chunks", chunk["id"])
    print(*mutator.log, sep="\n")  # pytest shows it if the test fails
    return mutator.random


@pytest.fixture
def gateway(environment, random, mongod, monkeypatch):
    """DEMI's push routes, which write to the mirror, and a MongoDB with the drifted records."""
    handler = FaultyPushHandler(environment.pushes)
    app = create_app(handler, key=KEY, limiter=FixedWindowLimiter(10_000))
    with serve_on_pooled_server(app) as url, copy_to_mongodb(environment, mongod, monkeypatch):
        monkeypatch.setenv("DEMI_API_BASE", url)
        monkeypatch.setenv("DEMI_APIM_KEY", KEY)
        yield handler


@pytest.fixture
def stop_job(environment, random, seed):
    """Return a function that runs `start_job(fault)` with a fault at a random one of its writes.

    That returns the run's output, the fault's name, and the snapshots before and after the run.
    """

    def run_with_fault(start_job):
        initial_rows, counter = environment.take_snapshot(), WriteFault()
        start_job(counter).run_remaining_steps()
        restore_rows(environment, initial_rows)
        before = environment.take_snapshot()
        fault = WriteFault(FAULTS[seed % len(FAULTS)], random.randrange(counter.write_count))
        print(f"{fault.name} at write {fault.write_index} of {counter.write_count}")
        with use_default_signal_handlers(), suppress(OpsError, KeyboardInterrupt):
            job = start_job(fault)
            job.run_remaining_steps()
        assert fault.write_count > fault.write_index
        run = RunOutput(job.folder.path, run_cli_in_process("runs", "show", job.result.run))
        print(run.process.stdout)
        return run, fault.name, before, environment.take_snapshot()

    return run_with_fault


def parse_unconfirmed_keys(run):
    """Return the keys that the verdict names as not confirmed, and the number that it omits."""
    match = re.search(r"Not confirmed as \w+: (.*?)(?: and (\d+) more)?\.", run.verdict)
    return (set(re.split(", | and ", match[1])), int(match[2] or 0)) if match else (set(), 0)


def parse_written_counts(run):
    """Return the counts in a sentence such as "Wrote 1 project and 2 comments.", by kind."""
    [sentence] = re.findall(r"(?:Wrote|Repaired|Undid|Pushed|It hid) (.*?)\.", run.verdict)
    kinds = {noun: kind for kind, noun in NOUNS.items()}
    pairs = re.findall(r"(\d+) (.+?)s?(?:, | and |$)", sentence)
    return {kinds[noun]: int(count) for count, noun in pairs}


def assert_stopped(run, fault_name):
    expected_status = "interrupted" if fault_name in SIGNALS else "failed"
    assert (run.result["status"], run.result["exit_code"]) == (expected_status, 1)
    assert (run.path / "diffs.csv").is_file()


def assert_writes_reported(run, before, after, fault_name=None):
    """Assert that the `done:` rows, the counters and the verdict have the store's writes."""
    written = find_written_records(before, after)
    rows = run.read_csv("findings.csv")
    done = {(row["kind"], row["id"]) for row in rows if row["action"].startswith("done:")}
    counters = run.result["counts"].values()

    assert done <= written
    assert_unconfirmed_named(run, {key for _, key in written - done}, fault_name)
    assert sum(c["written"] + c.get("cascaded", 0) for c in counters) == len(done)
    if done:
        assert parse_written_counts(run) == Counter(kind for kind, _ in done)


def assert_unconfirmed_named(run, unreported_keys, fault_name):
    """Only a write whose response was lost may be uncounted, and the verdict must name it."""
    named_keys, omitted_count = parse_unconfirmed_keys(run)
    assert len(unreported_keys) <= (fault_name == "response lost")
    assert len(unreported_keys - named_keys) <= omitted_count


def assert_leaks_reported(run, environment, *, is_full_scan):
    """Assert that `leaks` counts the mirror's leaks: all of them, or at least no other row."""
    definite_keys, possible_keys = find_leaks(environment.eagle, environment.take_snapshot())
    rows = run.read_csv("findings.csv")
    leak_keys = {
        row["id"]
        for row in rows
        if row["is_leak"].lower() == "true" and not row["action"].startswith("done:")
        if row["action"]
    }
    unconfirmed_keys, omitted_count = parse_unconfirmed_keys(run)

    assert len(leak_keys - possible_keys - unconfirmed_keys) <= omitted_count
    if is_full_scan:
        assert definite_keys <= leak_keys
    if run.result["job"] == "repair":
        assert run.result["leaks"] == len(leak_keys)
        exposed_counts = re.findall(r"exposing (\d+)", " ".join(run.result["causes"]))
        assert sum(map(int, exposed_counts)) <= len(leak_keys)
    elif run.result["exit_code"] == 1:  # it stopped comparing, so it cannot claim zero leaks
        assert run.result["leaks"] == (len(leak_keys) or None)
    else:  # None if its checkpoint made it skip a part of a kind
        assert (run.result["leaks"] or 0) == len(leak_keys)


def resume_run(run, environment):
    """Run the first printed command, which must repeat the job, and check what that reports."""
    arguments, before = list_next_commands(run.process.stdout)[0], environment.take_snapshot()
    assert (arguments[0], "--live" in arguments) == (run.result["job"], True)
    resumed = run_command(*arguments)
    print(resumed.process.stdout)
    assert resumed.process.returncode == resumed.result["exit_code"] != 1
    if run.result["job"] != "repush":
        assert_writes_reported(resumed, before, environment.take_snapshot())
    return resumed


def follow_next_steps(run, environment):
    """Run the printed commands, and those that they print, until none is left."""
    pending_commands = list_next_commands(run.process.stdout)
    for _ in range(MAX_COMMAND_COUNT):
        assert not any(arguments[0] == "undo" for arguments in pending_commands)
        # A repush needs MongoDB, which these runs do not have.
        pending_commands = [arguments for arguments in pending_commands if arguments[0] != "repush"]
        if not pending_commands:
            return
        arguments, before = pending_commands.pop(0), environment.take_snapshot()
        run = run_command(*arguments)
        print("opslib", *arguments, "\n", run.process.stdout)
        assert run.process.returncode in (0, 3)
        if "--live" in arguments:
            assert_writes_reported(run, before, environment.take_snapshot())
            assert_leaks_reported(run, environment, is_full_scan=False)
        pending_commands[:0] = list_next_commands(run.process.stdout)
    pytest.fail(f"{MAX_COMMAND_COUNT} commands did not converge: {pending_commands} are left.")


def find_current_drift(environment):
    return find_drift(environment.eagle, environment.take_snapshot())


def get_rows_without_null_markers(environment):
    """DEMI clears a move marker by setting it to null, and opslib by removing it."""
    return {
        address: {f: v for f, v in row.items() if v is not None or not f.startswith("movedFrom")}
        for address, row in get_content(environment).items()
    }


def test_repair_stopped_at_random_write_reports_store_and_converges(environment, random, stop_job):
    parameters = {"live": True, "hide_unpublished": random.random() < 0.7, "allow_widen": True}

    run, fault_name, before, after = stop_job(
        lambda fault: Repair.start(store=FaultyStore(environment.store, fault), **parameters)
    )

    assert_stopped(run, fault_name)
    assert_writes_reported(run, before, after, fault_name)
    assert_leaks_reported(run, environment, is_full_scan=True)
    resumed = resume_run(run, environment)
    assert_leaks_reported(resumed, environment, is_full_scan=True)
    has_left_rows = any("left:" in row["action"] for row in resumed.read_csv("findings.csv"))
    assert resumed.process.returncode == (
        3 if find_current_drift(environment) or has_left_rows else 0
    )
    follow_next_steps(resumed, environment)
    assert find_current_drift(environment) == {}


def test_backfill_stopped_at_random_write_reports_store_and_converges(environment, stop_job):
    def start_backfill(fault):
        store = FaultyStore(environment.store, fault)
        return Backfill.start(store=store, live=True, state=f"{fault.write_index}.json")

    run, fault_name, before, after = stop_job(start_backfill)

    assert_stopped(run, fault_name)
    assert_writes_reported(run, before, after, fault_name)
    assert_leaks_reported(run, environment, is_full_scan=False)
    resumed = resume_run(run, environment)
    assert resumed.process.returncode == 3 or not resumed.result["leaks"]
    follow_next_steps(resumed, environment)
    follow_next_steps(run, environment)
    # A backfill copies no document, and does not look for what Eagle has withdrawn.
    assert {
        key: fault
        for key, fault in find_current_drift(environment).items()
        if fault in ("is missing", "is stale")
        and environment.eagle.get_record(key)["_schemaName"] != "Document"
    } == {}


def test_undo_stopped_at_random_write_reports_store_and_converges(environment, stop_job):
    original_rows = get_rows_without_null_markers(environment)
    repair = Repair.run(live=True, hide_unpublished=True).result.run
    parameters = {"run_id": repair, "live": True, "allow_widen": True}

    run, fault_name, before, after = stop_job(
        lambda fault: Undo.start(store=FaultyStore(environment.store, fault), **parameters)
    )

    assert_stopped(run, fault_name)
    assert_writes_reported(run, before, after, fault_name)
    assert run.result["leaks"] is None  # an undo does not read Eagle
    resumed = resume_run(run, environment)
    assert resumed.result["related_runs"] == {"undoes": repair}
    left_keys = {row["id"] for row in resumed.read_csv("findings.csv") if row["finding"] == "left"}
    assert resumed.process.returncode == (3 if left_keys else 0)
    rows = get_rows_without_null_markers(environment)
    original_keys = {get_key(row) for a, row in original_rows.items() if a[0] != "chunks"}
    # An undo narrows a document that the run created, because the search index sees no delete.
    narrowed_keys = {
        get_key(row)
        for address, row in rows.items()
        if address[0] == "documents" and not oracle.is_row_public(row)
    } - original_keys
    differing_keys = {key for _, key in find_written_records(original_rows, rows)}
    assert differing_keys - narrowed_keys == left_keys - narrowed_keys


def test_repush_stopped_at_random_write_reports_store_and_converges(
    environment, random, gateway, stop_job
):
    kind = random.choice([*PUSH_SCHEMAS])

    def start_repush(fault):
        gateway.fault = fault
        return Repush.start(clock=Clock(speed=1000), kind=kind, live=True, rate=6000)

    run, fault_name, before, after = stop_job(start_repush)

    # A repush continues after a failed push, and reports the record as unresolved.
    expected = ("interrupted", 1) if fault_name in SIGNALS else ("attention", 3)
    assert (run.result["status"], run.result["exit_code"]) == expected
    assert run.result["leaks"] is None  # a repush does not compare
    pushed_keys, pushes = find_pushed_keys(before, after), run.read_csv("pushes.csv")
    accepted_keys = {row["id"] for row in pushes if row["status"] == "accepted"}
    assert accepted_keys <= pushed_keys
    assert run.result["counts"][kind]["accepted"] == len(accepted_keys)
    assert sum(parse_written_counts(run).values()) == len(accepted_keys)
    assert_unconfirmed_named(run, pushed_keys - accepted_keys, fault_name)
    gateway.fault = WriteFault()
    resumed = resume_run(run, environment)
    record_ids = {record["_id"] for record in environment.eagle.list_records(PUSH_SCHEMAS[kind])}
    unpushed_keys = record_ids - find_pushed_keys(before, environment.take_snapshot())
    pushes += resumed.read_csv("pushes.csv") if (resumed.path / "pushes.csv").exists() else []
    ignored_keys = {row["id"] for row in pushes if row["status"] in ("ignored", "sealed")}
    rejected_keys = {row["id"] for row in pushes if row["status"] == "rejected"}
    listed_keys = {row["id"] for row in resumed.read_csv("findings.csv")}
    assert unpushed_keys == listed_keys | ignored_keys | rejected_keys
