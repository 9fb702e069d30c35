"""A plain repair restores the rows that opslib 0.2.0 hid and marked with `opslibHidden`."""

import pytest

import opslib
from tests.compatibility.released_files import V0_2_0
from tests.support.environment import get_written_ids

HIDDEN_PROJECT_ID = "62d05979ab0000000000000a"
PUBLISHED = ["public", "staff", "sysadmin"]


@pytest.fixture
def release():
    return V0_2_0


@pytest.mark.parametrize(
    ("record_id", "expected_row_count"),
    [(V0_2_0.hidden_document_id, 1), (HIDDEN_PROJECT_ID, 9)],
    ids=["document", "project with descendants"],
)
def test_repair_of_republished_record_restores_marked_rows(
    open_released_environment, record_id, expected_row_count
):
    environment = open_released_environment(is_repaired=True)
    environment.eagle.update_record(record_id, read=PUBLISHED)
    before = environment.take_snapshot()

    opslib.Repair.run(live=True)

    after = environment.take_snapshot()
    written_ids = get_written_ids(before, after)
    restored = [
        key for key, row in before.items() if "opslibHidden" in row and key[2] in written_ids
    ]
    assert len(restored) == expected_row_count
    assert [
        (
            "public" in before[key]["read"],
            "public" in after[key]["read"],
            "opslibHidden" in after[key],
        )
        for key in restored
    ] == [(False, True, False)] * expected_row_count
