"""A mirror's pairing holds in any working directory, and against a source of either type."""

import pytest

from opslib import Backfill, Reconcile, Repair, UsageError
from tests.support.mongo_source import copy_to_mongodb
from tests.support.small_corpus import TINY, create_small_environment


@pytest.fixture
def environment(create_environment, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return create_small_environment(create_environment)


def test_repair_refused_source_is_refused_in_another_directory(
    environment, create_environment, monkeypatch, tmp_path
):
    monkeypatch.delenv("OPSLIB_RUNS")
    mirror = Repair.run(live=True).result.environment["mirror"]
    create_environment(shape=TINY)  # its comments are under other periods
    monkeypatch.setenv("COSMOS_ENDPOINT", mirror)
    before = environment.take_snapshot()
    with pytest.raises(UsageError, match="paired"):
        Repair.run(live=True)
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path / "other")

    with pytest.raises(UsageError, match="paired"):
        Repair.run(live=True)

    assert environment.take_snapshot() == before
    assert any((tmp_path / "state" / "opslib").iterdir())


@pytest.mark.parametrize("job", [Backfill, Repair])
def test_job_first_mongodb_of_mirror_paired_with_api_exits_2(environment, mongod, monkeypatch, job):
    Repair.run(live=True)
    comment = environment.list_published("Comment")[0]
    for number in range(60):
        environment.eagle.put_record(comment | {"_id": f"65ab0000cd{number:014x}"})
    monkeypatch.setenv("OPSLIB_SOURCE", "mongodb")
    before = environment.take_snapshot()

    with copy_to_mongodb(environment, mongod, monkeypatch):
        assert Reconcile.run(comments=True).result.exit_code == 3  # with drift, it pairs nothing
        with pytest.raises(UsageError, match="paired"):
            job.run(live=True)

    assert environment.take_snapshot() == before


def test_repair_mongodb_is_accepted_after_full_reconcile_without_drift(
    environment, mongod, monkeypatch
):
    Repair.run(live=True)
    monkeypatch.setenv("OPSLIB_SOURCE", "mongodb")

    with copy_to_mongodb(environment, mongod, monkeypatch):
        assert Reconcile.run(comments=True).result.exit_code == 0
        assert Repair.run(live=True).result.exit_code == 0
