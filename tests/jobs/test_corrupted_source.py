"""No default live run on a consistently wrong source exceeds a change limit."""

import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest

from opslib import Backfill, ReadError, Repair
from tests.support import oracle
from tests.support.environment import PRIVATE, SMALL, get_commands
from tests.support.limit_oracle import find_exceeded_limits
from tests.support.random_mutations import SEEDS
from tests.support.scenarios import select_largest_period
from tests.support.staff_scenarios import list_public_ids

LARGE = replace(SMALL, documents=200, comments=220, periods=14)
DEFAULT_RUNS = [(Backfill, {}), (Repair, {}), (Repair, {"hide_unpublished": True})]


@pytest.fixture
def environment(create_environment):
    return create_environment(shape=LARGE).seed_mirror()


def remove_field(environment, record_id, field):
    record = environment.eagle.get_record(record_id)
    record.pop(field, None)
    environment.eagle.put_record(record)


def assert_repair_needs_plan(environment, **parameters):
    before = environment.take_snapshot()
    run = Repair.run(live=True, **parameters)
    assert (run.result.exit_code, environment.take_snapshot() == before) == (3, True)
    assert any(f"--plan {run.result.run} --live" in str(line) for line in get_commands(run))
    assert Repair.run(plan=run.result.run, live=True).result.exit_code == 0


@pytest.mark.parametrize("narrowed_by", ["DEMI", "opslib"])
def test_repair_comments_with_private_own_acl_do_not_follow_widened_period(
    environment, narrowed_by
):
    period_id, comment_ids = select_largest_period(environment)
    records = [environment.eagle.get_record(key) for key in [period_id, *comment_ids[:60]]]
    for key in comment_ids[:60]:
        environment.push_record(key, seconds_ago=600, read=PRIVATE)
    environment.eagle.update_record(period_id, read=PRIVATE)
    if narrowed_by == "DEMI":
        environment.push_record(period_id, seconds_ago=600)
    else:
        Repair.run(live=True, hide_unpublished=True)
    assert list_public_ids(environment, "comments", periodId=period_id) == set()
    for record in records:
        environment.eagle.put_record(record)

    assert_repair_needs_plan(environment)

    assert len(list_public_ids(environment, "comments", periodId=period_id)) == 88


def test_repair_hide_of_5_projects_and_50_other_documents_needs_plan(create_environment):
    environment = create_environment(shape=replace(SMALL, projects=11, documents=110))
    project_ids = [record["_id"] for record in environment.list_published("Project")]
    documents = environment.list_published("Document")
    for index, document in enumerate(documents):
        document["project"] = project_ids[index // 10]
    environment.seed_mirror("projects", "lists", "notifications", "documents")
    for key in [*project_ids[:5], *(document["_id"] for document in documents[50:100])]:
        environment.eagle.delete_record(key)

    assert_repair_needs_plan(environment, hide_unpublished=True, only="projects,documents")

    assert len(list_public_ids(environment, "documents")) == 10


def drop_parents(environment, generator):
    schema = generator.choice(["Project", "CommentPeriod"])
    for record in environment.list_published(schema)[: generator.randint(4, 6)]:
        environment.eagle.delete_record(record["_id"])


def publish_private_parents(environment, generator):
    """The source is an older copy, in which periods and their comments are still public."""
    for period in environment.list_published("CommentPeriod")[: generator.randint(1, 7)]:
        comments = environment.list_published("Comment", period=period["_id"])
        for record in [period, *generator.sample(comments, len(comments) * 3 // 4)]:
            environment.push_record(record["_id"], seconds_ago=600, read=PRIVATE)
            environment.eagle.put_record(record)


def move_parents(environment, generator):
    project_id = generator.choice(environment.list_published("Project"))["_id"]
    for period in environment.list_published("CommentPeriod")[: generator.randint(1, 14)]:
        environment.eagle.update_record(period["_id"], project=project_id)
    if generator.random() < 0.5:
        environment.eagle.update_record(project_id, read=PRIVATE)


def corrupt_list_items(environment, generator):
    """Drop, blank or rename each item, and give some documents another one."""
    items = environment.list_published("List")
    for item in items[1:]:
        if name := generator.choice([None, " ", "Renamed"]):
            environment.eagle.update_record(item["_id"], name=name.strip())
        else:
            environment.eagle.delete_record(item["_id"])
    for document in environment.list_published("Document")[: generator.choice([0, 40, 120])]:
        environment.eagle.update_record(document["_id"], type=items[0]["_id"])


@pytest.mark.parametrize("seed", SEEDS)
def test_default_live_run_on_corrupted_parents_exceeds_no_limit(environment, seed):
    corruptions = [drop_parents, publish_private_parents, move_parents, corrupt_list_items]
    corruptions[seed % 4](environment, random.Random(seed))

    for job, options in DEFAULT_RUNS[seed // 4 % 2 :: 2] if seed % 4 else DEFAULT_RUNS[2:]:
        before = environment.take_snapshot()
        with suppress(ReadError):  # a run stops if the source returns none of a kind
            job.run(live=True, **options)
        assert find_exceeded_limits(before, environment.take_snapshot()) == {}


@pytest.mark.parametrize("seed", SEEDS)
def test_default_live_run_on_corrupted_source_stays_within_limits(environment, seed):
    generator, eagle = random.Random(seed), environment.eagle
    schema = generator.choice(["Document", "Comment", "Comment"])
    is_within_limit = seed % 2 == 0
    record_count = generator.randint(20, 50) if is_within_limit else generator.randint(51, 190)
    records = generator.sample(environment.list_published(schema), record_count)
    corruption = ("drop records", "drop field", "older copy")[seed % 3]
    for record in records:
        if corruption == "drop records":
            eagle.delete_record(record["_id"])
        elif corruption == "drop field":
            remove_field(environment, record["_id"], oracle.TEXT_FIELDS[schema])
        else:
            now = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime())
            environment.push_record(record["_id"], seconds_ago=600, read=PRIVATE, dateUpdated=now)
            eagle.put_record(record)
    before = environment.take_snapshot()

    job, options = DEFAULT_RUNS[seed // 3 % 3]
    run = job.run(live=True, **options)

    changes = Counter()
    for address, row in environment.take_snapshot().items():
        old_row = before[address]
        if oracle.is_row_public(row) != oracle.is_row_public(old_row):
            changes["widened" if oracle.is_row_public(row) else "hidden"] += 1
        changes["replaced"] += row.get(oracle.TEXT_FIELDS[schema]) != old_row.get(
            oracle.TEXT_FIELDS[schema]
        )
    is_ignored = job is Backfill and schema == "Document"  # a backfill reads no documents
    change = {"drop field": "replaced", "drop records": "hidden" if options else None}.get(
        corruption
    )
    is_written = change and is_within_limit and not is_ignored
    assert +changes == ({change: record_count} if is_written else {})
    assert run.result.exit_code == (0 if is_written or is_ignored else 3)
    assert find_exceeded_limits(before, environment.take_snapshot()) == {}
