"""An ids file is one id per line, or a table with a column `id` or exactly one column of ids."""

from pathlib import Path

import pandas as pd
import pytest

from opslib import Reconcile, Repair, UsageError
from tests.support.environment import PRIVATE, get_written_ids
from tests.support.scenarios import get_leak_ids
from tests.support.small_corpus import create_small_environment

IDS_FILE = Path("ids.csv")


@pytest.fixture
def environment(create_environment):
    return create_small_environment(create_environment)


@pytest.fixture
def leak_ids(environment):
    """Three documents that leak, by their placeholder in a file's template."""
    ids = [record["_id"] for record in environment.list_published("Document")[:3]]
    for record_id in ids:
        environment.eagle.delete_record(record_id)
    return dict(zip("ABC", ids, strict=True))


@pytest.mark.parametrize(
    ("template", "encoding"),
    [
        pytest.param("{A}\r\n\r\n{B}", "utf-8-sig", id="one id per line"),
        pytest.param("parent_id,id,eagleId\n{C},{A},{C}\n{C},{B},{C}\n", "utf-8", id="id column"),
        pytest.param("Name,Document ID\nPlan,{A}\nMap,{B}\n", "utf-8", id="one column of ids"),
        pytest.param("Name,Record\nPlan,{A}\nMap,{B}\n", "utf-8", id="header without ID"),
        pytest.param(
            'Name,ID,,\r\n"Plan, ""final""\nversion",{A},,\r\nMap,{B},,\r\n,,,\r\n',
            "utf-8-sig",
            id="spreadsheet with empty cells",
        ),
        pytest.param("id;Nom\r\n{A};Résumé, 2\r\n{B};Carte\r\n", "cp1252", id="semicolons"),
        pytest.param("Name\tDocument ID\r\nPlan\t{A}\r\nMap\t{B}\r\n", "utf-8", id="tabs"),
    ],
)
def test_reconcile_valid_ids_file_selects_its_ids(leak_ids, template, encoding):
    IDS_FILE.write_bytes(template.format(**leak_ids).encode(encoding))

    assert get_leak_ids(Reconcile.run(ids_file=IDS_FILE)) == {leak_ids["A"], leak_ids["B"]}


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Old ID,New ID", "{A},{B}"),
        ("eagleId,projectId", "{A},{B}"),
        ("Withdrawn,Replacement ID", "{A},{B}"),
        ("Title,Region", "Plan,Skeena"),
    ],
)
def test_reconcile_table_without_single_id_column_exits_2_naming_columns(leak_ids, header, row):
    IDS_FILE.write_text(f"{header}\n{row.format(**leak_ids)}\n")

    with pytest.raises(UsageError) as error:
        Reconcile.run(ids_file=IDS_FILE)

    assert [name for name in header.split(",") if name not in str(error.value)] == []


@pytest.mark.parametrize("template", ["{A},{C}\n{B},{C}\n", "2,{A}\n3,{B}\n"])
def test_reconcile_two_columns_of_ids_without_header_exits_2(leak_ids, template):
    IDS_FILE.write_text(template.format(**leak_ids))

    with pytest.raises(UsageError, match=IDS_FILE.name):
        Reconcile.run(ids_file=IDS_FILE)


def test_reconcile_findings_csv_with_renamed_id_column_exits_2_naming_columns(leak_ids):
    findings = pd.read_csv(Reconcile.run().folder.path / "findings.csv", dtype=str)
    findings.rename(columns={"id": "Leaked document"}).to_csv(IDS_FILE, index=False)

    with pytest.raises(UsageError, match=r"(?s)Leaked document.*parent_id"):
        Reconcile.run(ids_file=IDS_FILE)


def test_repair_series_csv_does_not_read_row_label_as_track_id(environment, leak_ids):
    environment.eagle.update_record(environment.get_row("projects", "2")["eagleId"], read=PRIVATE)
    pd.Series([leak_ids["A"]], index=[2], name="id").to_csv(IDS_FILE)
    before = environment.take_snapshot()

    Repair.run(ids_file=IDS_FILE, hide_unpublished=True, live=True)

    assert get_written_ids(before, environment.take_snapshot()) == {leak_ids["A"]}
