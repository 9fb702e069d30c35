"""A file that a user saved in a run directory does not stand for that run."""

import pytest

from opslib import Reconcile, Repair, Undo, UsageError
from tests.support.environment import get_written_ids
from tests.support.small_corpus import create_small_environment


@pytest.fixture
def environment(create_environment):
    """The mirror lacks three comments."""
    environment = create_small_environment(create_environment)
    for record in environment.list_published("Comment")[:3]:
        environment.remove_row("comments", record["_id"])
    return environment


@pytest.mark.parametrize(
    ("file_name", "job", "parameter", "options"),
    [
        ("plan.jsonl", Repair, "plan", {"live": True}),
        ("findings.csv", Repair, "from_run", {"live": True}),
        ("findings.csv", Reconcile, "from_run", {}),
        ("journal.jsonl", Undo, "run_id", {"live": True}),
    ],
)
def test_job_trimmed_copy_in_run_directory_exits_2(environment, file_name, job, parameter, options):
    original = Repair.run(live=job is Undo).folder.path / file_name
    copy = original.with_stem("approved")
    copy.write_bytes(b"".join(original.read_bytes().splitlines(keepends=True)[:-2]))
    before = environment.take_snapshot()

    with pytest.raises(UsageError, match=copy.name):
        job.run(**{parameter: str(copy)}, **options)

    assert environment.take_snapshot() == before


@pytest.mark.parametrize(
    ("file_name", "parameter"), [("plan.jsonl", "plan"), ("findings.csv", "from_run")]
)
def test_repair_original_file_in_run_directory_selects_run(environment, file_name, parameter):
    original = Repair.run().folder.path / file_name
    before = environment.take_snapshot()

    Repair.run(**{parameter: str(original)}, live=True)

    assert len(get_written_ids(before, environment.take_snapshot())) == 3
