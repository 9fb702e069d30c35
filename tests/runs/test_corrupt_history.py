"""A run whose findings.csv is corrupt is named. It never reads as a run that found nothing."""

import pytest

from opslib import Investigate, OpsError, Reconcile, Repair
from opslib.cli import main
from tests.support.small_corpus import create_small_environment

CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated after the header": lambda content: content.splitlines(keepends=True)[0],
    "truncated in the id": lambda content: content[: content.index(b"\n") + 10],
}

pytestmark = pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)


@pytest.fixture
def leak_id(create_environment):
    environment = create_small_environment(create_environment)
    document_id = environment.get_document()["_id"]
    environment.eagle.delete_record(document_id)
    return document_id


def corrupt_findings(run, corrupt):
    path = run.folder.path / "findings.csv"
    path.write_bytes(corrupt(path.read_bytes()))


def test_investigate_corrupt_findings_of_repair_names_run(leak_id, corrupt):
    repair = Repair.run(live=True, hide_unpublished=True)
    corrupt_findings(repair, corrupt)

    try:
        output = repr(Investigate.run(id=leak_id).history())
    except OpsError as error:
        output = str(error)

    assert repair.result.run in output


def test_runs_history_corrupt_findings_of_reconcile_names_run(leak_id, corrupt, capsys):
    reconcile = Reconcile.run()
    corrupt_findings(reconcile, corrupt)
    capsys.readouterr()

    assert main(["runs", "history", leak_id]) == 1

    assert reconcile.result.run in "".join(capsys.readouterr())
