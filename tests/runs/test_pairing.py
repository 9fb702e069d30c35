import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from opslib.errors import OpsError, UsageError
from opslib.runs.directory import get_runs_root
from opslib.runs.pairing import Pairing, check_pairing, find_pairings, save_pairing

MIRROR = "sqlite:////nowhere/demi.db"
PRODUCTION_API = "http://127.0.0.1:1/api/public"
TEST_API = "http://127.0.0.1:2/api/public"


def build_pairing(source_identity, *, target=MIRROR, source_name="api", run="first"):
    return Pairing(target=target, source_name=source_name, source_identity=source_identity, run=run)


def test_check_pairing_with_other_source_exits_2_unless_forced():
    save_pairing(build_pairing(PRODUCTION_API))

    check_pairing(build_pairing(PRODUCTION_API, run="second"), live=True, force=False)
    check_pairing(build_pairing(TEST_API), live=True, force=True)
    with pytest.raises(UsageError, match="--force") as raised:
        check_pairing(build_pairing(TEST_API), live=True, force=False)

    assert PRODUCTION_API in str(raised.value)
    assert TEST_API in str(raised.value)


@pytest.mark.parametrize(("force", "expected"), [(False, PRODUCTION_API), (True, TEST_API)])
def test_save_pairing_with_other_source_replaces_only_if_forced(force, expected):
    save_pairing(build_pairing(PRODUCTION_API))

    save_pairing(build_pairing(TEST_API), force=force)

    saved = json.loads((get_runs_root() / "pairings.json").read_text())
    assert saved["format"] == 1
    assert [pairing["source_identity"] for pairing in saved["pairings"]] == [expected]


@pytest.mark.parametrize("change", [{"source_name": "mongodb"}, {"target": "sqlite:////other.db"}])
def test_check_pairing_with_other_target_or_source_name_returns_no_warning(change):
    save_pairing(build_pairing(PRODUCTION_API))
    assert check_pairing(build_pairing(TEST_API, **change)) == ""


def test_save_pairing_with_concurrent_writers_loses_none():
    pairings = [build_pairing(PRODUCTION_API, target=f"mirror-{index}") for index in range(12)]
    with ThreadPoolExecutor(6) as executor:
        list(executor.map(save_pairing, pairings))
    assert [find_pairings(pairing.target)[0] for pairing in pairings] == pairings


def test_find_pairing_with_corrupt_file_raises():
    save_pairing(build_pairing(PRODUCTION_API))
    (get_runs_root() / "pairings.json").write_text('{"format": 1, "pair')
    with pytest.raises(OpsError, match=r"pairings\.json"):
        find_pairings(MIRROR)
