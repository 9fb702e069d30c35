"""The pairings.json that opslib 0.2.0 wrote accepts its sources, and refuses others."""

import pytest

import opslib
from opslib.sandbox.fake_eagle import create_app
from opslib.sandbox.wsgi_server import serve_app
from tests.compatibility.released_files import V0_2_0

RELEASED_MONGODB_IDENTITY = "mongodb:epic/5227045c-438a-4c75-9a86-6abcafabde7b"


@pytest.fixture
def release():
    return V0_2_0


def test_repair_with_paired_api_writes(release, open_released_environment):
    environment = open_released_environment(is_repaired=False)
    release.copy_file("runs/pairings.json")
    before = environment.take_snapshot()

    assert opslib.Repair.run(live=True, only="organizations").result.exit_code == 0

    assert environment.take_snapshot() != before


def test_repair_with_other_api_exits_2(release, open_released_environment, monkeypatch):
    environment = open_released_environment(is_repaired=False)
    release.copy_file("runs/pairings.json")
    before = environment.take_snapshot()

    with serve_app(create_app(environment.eagle)) as other_url:
        monkeypatch.setenv("EAGLE_API_BASE", f"{other_url}/api/public")
        with pytest.raises(opslib.UsageError, match=release.repair_run):
            opslib.Repair.run(live=True)

    assert environment.take_snapshot() == before


def test_repush_with_paired_mongodb_sends(release, released_collection, released_gateway):
    database = released_collection.database
    [collection] = database.list_collections(filter={"name": "epic"})
    identity = f"mongodb:{database.name}/{collection['info']['uuid'].as_uuid()}"
    path = release.copy_file("runs/pairings.json")
    path.write_text(path.read_text().replace(RELEASED_MONGODB_IDENTITY, identity))

    assert opslib.Repush.run(kind="comment", live=True, limit=1).result.exit_code == 0

    assert len(released_gateway.ids) == 1


def test_repush_with_other_mongodb_exits_2(release, released_gateway):
    release.copy_file("runs/pairings.json")

    with pytest.raises(opslib.UsageError, match=RELEASED_MONGODB_IDENTITY):
        opslib.Repush.run(kind="comment", live=True, limit=1)

    assert released_gateway.ids == []
