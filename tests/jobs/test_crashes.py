"""Every job can be stopped at any write: a rerun ends where an uninterrupted run does."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from opslib import Backfill, Repair, Undo, UsageError
from tests.support.crash_injection import CRASH_POINTS, CrashInjector, restore_rows, run_until_crash
from tests.support.environment import PRIVATE
from tests.support.oracle import MirrorSnapshot
from tests.support.random_mutations import SEEDS, RandomMutator
from tests.support.small_corpus import create_small_environment
from tests.support.undo import get_content

TIMESTAMPS = ("updatedAt", "notifiedAt", "parentStampedAt", "cascadePendingAt")


@pytest.fixture
def environment(create_environment):
    return create_small_environment(create_environment)


def inject_small_collision(environment):
    """A period, three comments and a document with two chunks are under the Track project."""
    notification = environment.inject_id_collision()
    kept, other = (r["_id"] for r in environment.list_published("Document", project=notification))
    environment.eagle.delete_record(other)
    environment.remove_row("documents", other)
    for chunk in (f"{kept}-2", *(f"{other}-{number}" for number in range(3))):
        environment.remove_row("chunks", chunk)


def remove_period(environment):
    period = environment.list_published("CommentPeriod")[1]["_id"]
    environment.remove_row("commentPeriods", period)
    for comment in environment.list_published("Comment", period=period):
        environment.remove_row("comments", comment["_id"])


def prepare_backfill(environment):
    inject_small_collision(environment)
    remove_period(environment)
    environment.remove_row("updates", environment.list_published("RecentActivity")[0]["_id"])
    environment.eagle.update_record(environment.list_published("Comment")[0]["_id"], read=PRIVATE)
    return Backfill, {}


def prepare_repair(environment):
    inject_small_collision(environment)
    environment.eagle.update_record(environment.list_published("Comment")[0]["_id"], read=PRIVATE)
    environment.eagle.update_record(environment.list_published("Project")[0]["_id"], read=PRIVATE)
    duplicated = environment.get_row("documents", environment.list_published("Document")[-1]["_id"])
    environment.add_row("documents", duplicated | {"projectId": "2", "contentExtracted": True})
    return Repair, {"hide_unpublished": True}


def prepare_parent_change(environment):
    """A period and a document move from a public project to one that the mirror keeps private."""
    period = environment.list_published("CommentPeriod")[2]
    target = next(
        p["_id"] for p in environment.list_published("Project") if p["_id"] != period["project"]
    )
    environment.push_record(target, seconds_ago=600, read=PRIVATE)
    environment.eagle.update_record(target, read=["public"])
    document = environment.list_published("Document", project=period["project"])[0]
    for record in (period, document):
        environment.eagle.update_record(record["_id"], project=target)
    return Repair, {}


def prepare_saved_plan(environment):
    _, parameters = prepare_repair(environment)
    return Repair, {"plan": Repair.run(**parameters).result.run}


def prepare_targeted_hide(environment):
    """The project has a document, three Updates, and a period with three comments."""
    project = environment.list_published("CommentPeriod")[2]["project"]
    environment.eagle.update_record(project, read=PRIVATE)
    return Repair, {"id": project, "hide_unpublished": True}


def prepare_undo(environment):
    inject_small_collision(environment)
    remove_period(environment)
    environment.eagle.update_record(
        environment.list_published("Organization")[0]["_id"], city="Smithers"
    )
    return Undo, {"run_id": Repair.run(live=True).result.run}


def get_comparable_rows(environment):
    """The mirror, with each timestamp that two runs cannot share reduced to whether it is set."""
    return {
        address: {
            field: bool(value) if field in TIMESTAMPS else value
            for field, value in row.items()
            if field not in ("_etag", "_ts")
        }
        for address, row in environment.take_snapshot().items()
    }


def find_harmed_keys(before, now, after):
    """The rows that are lost or orphaned, or more public than they are both before and after."""
    lost = (before.copies.keys() & after.copies.keys()) - now.copies.keys()
    exposed = {
        key
        for key in now.copies
        if now.is_public(key) > (before.is_public(key) or after.is_public(key))
    }
    return lost | exposed | (now.find_orphans() - before.find_orphans())


def crash_and_rerun(environment, job, parameters, crash_point, *, select_indexes):
    """Crash at each of `select_indexes(write_count)`, and return an uninterrupted run's count."""
    start, reference_store = environment.take_snapshot(), CrashInjector(environment.store)
    initial_runs = set(Path("runs").glob("*/"))
    result = job.run(store=reference_store, live=True, **parameters).result
    expected, before, after = (
        get_comparable_rows(environment),
        MirrorSnapshot(start),
        MirrorSnapshot(environment.take_snapshot()),
    )
    harmed_keys = set()

    def observe():
        harmed_keys.update(
            find_harmed_keys(before, MirrorSnapshot(environment.take_snapshot()), after)
        )

    for write_index in select_indexes(reference_store.count):
        restore_rows(environment, start)
        for directory in set(Path("runs").glob("*/")) - initial_runs:
            shutil.rmtree(directory)  # each run reads every stored one for the index
        Path("seed-public-reads.state.json").unlink(missing_ok=True)
        crash_injector = CrashInjector(
            environment.store, write_index=write_index, crash_point=crash_point, observe=observe
        )
        if crash_point in CRASH_POINTS:
            run_until_crash(job, crash_injector, **parameters)
            crash_injector = CrashInjector(environment.store, observe=observe)

        run = job.run(store=crash_injector, live=True, **parameters)

        assert get_comparable_rows(environment) == expected, f"stopped at write {write_index}"
        assert harmed_keys == set(), f"stopped at write {write_index}"
        assert run.result.exit_code == result.exit_code, f"stopped at write {write_index}"
        if crash_point not in CRASH_POINTS:
            assert run.result.counts == result.counts, f"response {write_index} was lost"
    return reference_store.count


# "before send" leaves the same mirror as "after commit" of the previous write. It differs only in
# the job's own files, which a backfill and an undo read again. A saved plan has a repair's writer.
@pytest.mark.parametrize(
    ("scenario", "writes", "crash_point"),
    [
        (scenario, writes, crash_point)
        for scenario, writes, crash_points in [
            (prepare_backfill, 10, [*CRASH_POINTS, "response lost"]),
            (prepare_repair, 20, ["after commit", "response lost"]),
            (prepare_saved_plan, 20, ["after commit"]),
            (prepare_targeted_hide, 10, ["after commit", "response lost"]),
            (prepare_parent_change, 8, ["after commit", "response lost"]),
            (prepare_undo, 15, [*CRASH_POINTS, "response lost"]),
        ]
        for crash_point in crash_points
    ],
)
def test_rerun_after_crash_at_any_write_converges_without_harm(
    environment, scenario, writes, crash_point
):
    job, parameters = scenario(environment)

    # Each write is a crash point. The other faults, and a saved plan, differ only in bookkeeping.
    step = 1 if crash_point == "after commit" and scenario is not prepare_saved_plan else 3

    def select_indexes(write_count):
        return range(write_count - 1, -1, -step)

    assert (
        crash_and_rerun(environment, job, parameters, crash_point, select_indexes=select_indexes)
        == writes
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_rerun_after_crash_converges_with_random_drift(create_environment, seed):
    environment = create_small_environment(
        create_environment, seed=seed, api_version=("january", "december")[seed % 2]
    )
    mutator = RandomMutator(environment, seed)
    mutator.inject_drift()
    job, parameters = mutator.choose_partial_run()
    if seed % 3:
        job, parameters = Repair, {"hide_unpublished": True}
    if seed % 3 == 2:
        job, parameters = Undo, {"run_id": Repair.run(live=True).result.run}
    print(*mutator.log, job.name, sep="\n")

    def sample_indexes(writes):
        return mutator.random.sample(range(writes), min(writes, 2))

    crash_and_rerun(environment, job, parameters, "after commit", select_indexes=sample_indexes)


def test_undo_after_crash_at_any_write_restores_mirror(environment):
    inject_small_collision(environment)
    remove_period(environment)
    start, original = environment.take_snapshot(), get_content(environment)

    for write_index in range(14):
        restore_rows(environment, start)
        stopped = run_until_crash(
            Repair,
            CrashInjector(environment.store, write_index=write_index, crash_point="after commit"),
        )

        undo = Undo.run(run_id=stopped, live=True)

        assert get_content(environment) == original, f"stopped at write {write_index}"
        assert undo.result.exit_code == 0


@contextmanager
def start_stalled_repair():
    """A live repair in another process, which has stored a document's new copy and hangs."""
    root = {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "tests.support.crash_injection"]
    with subprocess.Popen(command, env=os.environ | root, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"stalled\n"
            [directory] = Path("runs").glob("*-repair-*")
            yield process, directory
        finally:
            process.kill()


@pytest.mark.parametrize("store", ["sqlite", "cosmos"])
def test_undo_and_rerun_succeed_after_sigkill_during_move(create_environment, store):
    environment = create_small_environment(create_environment, store)
    inject_small_collision(environment)
    start, original = environment.take_snapshot(), get_content(environment)
    [document] = environment.list_rows("documents", contentExtracted=True)

    with start_stalled_repair() as (process, directory):
        process.kill()
        assert process.wait() == -signal.SIGKILL

    assert len(environment.store.get_rows("documents", [document["id"]])) == 2
    killed = environment.take_snapshot()
    assert Undo.run(run_id=directory.name, live=True).result.exit_code == 0
    assert get_content(environment) == original

    restore_rows(environment, killed)
    assert Repair.run(live=True).result.exit_code == 0
    rerun = get_comparable_rows(environment)
    restore_rows(environment, start)
    Repair.run(live=True)
    assert rerun == get_comparable_rows(environment)


def test_second_live_run_is_refused_and_names_the_first(environment):
    inject_small_collision(environment)

    with start_stalled_repair() as (process, directory):
        stalled = environment.take_snapshot()
        for job, parameters in ((Backfill, {}), (Repair, {}), (Undo, {"run_id": directory.name})):
            with pytest.raises(UsageError, match=rf"{directory.name} \(process {process.pid}\)"):
                job.run(live=True, **parameters)
        assert Repair.run().result.exit_code == 0
        assert environment.take_snapshot() == stalled
