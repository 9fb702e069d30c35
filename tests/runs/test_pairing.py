import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from opslib.errors import OpsError, UsageError
from opslib.runs.directory import get_runs_root
from opslib.runs.pairing import (
    Pairing,
    find_conflicting_pairing,
    find_pairing,
    require_pairing,
    save_pairing,
)
from tests.support.stored_runs import create_stored_run

MIRROR = "sqlite:////nowhere/demi.db"
PRODUCTION_API = "http://127.0.0.1:1/api/public"
TEST_API = "http://127.0.0.1:2/api/public"


def build_pairing(source_identity, *, target=MIRROR, source_name="api", run="first"):
    return Pairing(target=target, source_name=source_name, source_identity=source_identity, run=run)


def create_run(api_url, **fields):
    return create_stored_run(environment={"eagle": api_url, "mirror": MIRROR}, **fields)


def test_require_pairing_with_other_source_exits_2_unless_forced():
    save_pairing(build_pairing(PRODUCTION_API))

    require_pairing(build_pairing(PRODUCTION_API, run="second"), force=False)
    require_pairing(build_pairing(TEST_API), force=True)
    with pytest.raises(UsageError, match="--force") as raised:
        require_pairing(build_pairing(TEST_API), force=False)

    assert PRODUCTION_API in str(raised.value)
    assert TEST_API in str(raised.value)


@pytest.mark.parametrize(("force", "expected"), [(False, PRODUCTION_API), (True, TEST_API)])
def test_save_pairing_with_other_source_replaces_only_if_forced(force, expected):
    save_pairing(build_pairing(PRODUCTION_API))

    assert save_pairing(build_pairing(TEST_API), force=force).source_identity == expected

    saved = json.loads((get_runs_root() / "pairings.json").read_text())
    assert saved["format"] == 1
    assert [pairing["source_identity"] for pairing in saved["pairings"]] == [expected]


@pytest.mark.parametrize("change", [{"source_name": "mongodb"}, {"target": "sqlite:////other.db"}])
def test_find_conflicting_pairing_with_other_target_or_source_name_returns_none(change):
    save_pairing(build_pairing(PRODUCTION_API))
    assert find_conflicting_pairing(build_pairing(TEST_API, **change)) is None


def test_save_pairing_with_concurrent_writers_loses_none():
    pairings = [build_pairing(PRODUCTION_API, target=f"mirror-{index}") for index in range(12)]
    with ThreadPoolExecutor(6) as executor:
        list(executor.map(save_pairing, pairings))
    assert [find_pairing(pairing.target, "api") for pairing in pairings] == pairings


def test_find_pairing_with_damaged_file_raises():
    save_pairing(build_pairing(PRODUCTION_API))
    (get_runs_root() / "pairings.json").write_text('{"format": 1, "pair')
    with pytest.raises(OpsError, match=r"pairings\.json"):
        find_pairing(MIRROR, "api")


@pytest.mark.parametrize(
    ("fields", "is_paired"),
    [
        ({}, True),
        ({"job": "backfill", "parameters": {"live": True}, "whole": False}, True),
        ({"job": "backfill", "parameters": {"live": False}, "whole": False}, False),
        ({"job": "repair", "parameters": {"live": True}, "status": "failed"}, False),
        ({"drift": 3, "status": "attention"}, False),
        ({"whole": False}, False),
    ],
)
def test_find_pairing_without_file_uses_stored_runs(fields, is_paired):
    create_run(PRODUCTION_API, **fields)
    assert (find_conflicting_pairing(build_pairing(TEST_API)) is not None) == is_paired


def test_save_pairing_with_stored_runs_keeps_oldest_source():
    create_run(PRODUCTION_API, hours_ago=5)
    create_run(TEST_API, hours_ago=1)
    assert save_pairing(build_pairing(TEST_API)).source_identity == PRODUCTION_API
