"""A repush does not publish what a takedown holds."""

from pathlib import Path

import pytest

from opslib import Takedown
from tests.support.mongo_source import copy_to_mongodb
from tests.support.small_corpus import create_small_environment


@pytest.mark.parametrize("has_mirror", [True, False])
def test_repush_held_comment_is_excluded(
    create_environment, mongod, monkeypatch, gateway, run_repush, has_mirror
):
    monkeypatch.setenv("OPSLIB_SOURCE", "api")
    environment = create_small_environment(create_environment)
    held_id, other_id = (record["_id"] for record in environment.list_published("Comment")[:2])
    Takedown.run(record_id=held_id, ticket="OPS-1", live=True)
    Path("ids.txt").write_text(f"{held_id}\n{other_id}\n")
    if not has_mirror:
        monkeypatch.delenv("COSMOS_ENDPOINT")

    with copy_to_mongodb(environment, mongod, monkeypatch):
        run = run_repush(kind="comment", ids_file="ids.txt", allow_widen=True)

    assert (gateway.ids, list(run.findings["id"])) == ([other_id], [held_id])
