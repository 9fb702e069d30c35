"""A repush excludes the records whose push would revert a staff write, or would fix nothing."""

from pathlib import Path

import pytest

from opslib import Reconcile
from tests.support.environment import PRIVATE, get_commands
from tests.support.mongo_source import copy_to_mongodb
from tests.support.scenarios import get_leak_ids
from tests.support.small_corpus import create_small_environment
from tests.support.staff_scenarios import IMAGE_ID, add_comment_41, publish_image


@pytest.fixture
def environment(create_environment, monkeypatch):
    monkeypatch.setenv("OPSLIB_SOURCE", "api")
    return create_small_environment(create_environment)


def test_repush_period_with_raised_count_is_excluded(
    environment, mongod, monkeypatch, gateway, run_repush
):
    period_id = add_comment_41(environment)
    other_id = environment.list_published("CommentPeriod")[0]["_id"]
    Path("ids.txt").write_text(f"{period_id}\n{other_id}\n")

    with copy_to_mongodb(environment, mongod, monkeypatch):
        run = run_repush(kind="commentPeriod", ids_file="ids.txt")

    assert (gateway.ids, list(run.findings["id"])) == ([other_id], [period_id])


def test_repush_image_that_demi_published_is_excluded(
    environment, mongod, monkeypatch, gateway, run_repush
):
    publish_image(environment)
    other_id = environment.get_document()["_id"]
    Path("ids.txt").write_text(f"{IMAGE_ID}\n{other_id}\n")

    with copy_to_mongodb(environment, mongod, monkeypatch):
        run = run_repush(kind="document", ids_file="ids.txt")

    assert (gateway.ids, list(run.findings["id"])) == ([other_id], [IMAGE_ID])


@pytest.mark.usefixtures("gateway")
def test_reconcile_leaked_organization_offers_hide_and_no_repush(environment, mongod, monkeypatch):
    organization_id = environment.list_published("Organization")[0]["_id"]
    environment.eagle.update_record(organization_id, read=PRIVATE)

    with copy_to_mongodb(environment, mongod, monkeypatch):
        run = Reconcile.run()

    commands = list(filter(None, get_commands(run)))
    assert get_leak_ids(run) == {organization_id}
    assert any("opslib repair" in line and "--hide-unpublished" in line for line in commands)
    assert [line for line in commands if "opslib repush" in line] == []
