"""A repush reads ids files and run references as the other jobs do."""

from pathlib import Path

import pytest

from opslib import Reconcile, UsageError
from tests.support.fake_gateway import build_comments, make_id, make_ids
from tests.support.id_notations import PASTED_NOTATIONS
from tests.support.small_corpus import create_small_environment

IDS_FILE = Path("ids.csv")


@pytest.fixture(autouse=True)
def insert_comments(epic):
    epic.insert_many(build_comments(10))


def test_repush_ids_file_in_any_notation_pushes_records(gateway, run_repush):
    notations = enumerate(PASTED_NOTATIONS.values(), 1)
    IDS_FILE.write_text("\n".join(format_id(make_id(number)) for number, format_id in notations))

    run_repush(ids_file=IDS_FILE)

    assert sorted(gateway.ids) == make_ids(1, 2, 3, 4, 5, 6, 7, 8)


def test_repush_findings_csv_with_owned_rows_pushes_eagle_records(gateway, run_repush):
    IDS_FILE.write_text(
        "id,kind,finding\n"
        "engage-77,comments,aclMismatch\n"
        "0b6f3c1e-52a7-4d09-9c41-7e2a8d5f1b34,comments,aclMismatch\n"
        f"{make_id(1)},comments,eagleOnly\n"
    )

    run_repush(ids_file=IDS_FILE)

    assert gateway.ids == make_ids(1)


def test_repush_series_csv_pushes_only_id_column(gateway, run_repush):
    IDS_FILE.write_text(f",id\n102,{make_id(1)}\n")

    result = run_repush(ids_file=IDS_FILE).result

    assert (result.exit_code, gateway.ids) == (0, make_ids(1))


def test_repush_two_columns_of_ids_exits_2_naming_columns(gateway, run_repush):
    IDS_FILE.write_text(f"Period ID,Comment ID\n{make_id(1)},{make_id(2)}\n")

    with pytest.raises(UsageError, match=r"Period ID.*Comment ID"):
        run_repush(ids_file=IDS_FILE)

    assert gateway.ids == []


def test_repush_from_run_is_copy_in_run_directory_exits_2(create_environment, gateway, run_repush):
    create_small_environment(create_environment)
    copy = Reconcile.run().folder.path / "approved.txt"
    copy.write_text(make_id(1))

    with pytest.raises(UsageError, match=copy.name):
        run_repush(from_run=str(copy))
