"""Users' copies of the released notebooks run against this version."""

import json
from pathlib import Path

import pytest

from opslib.cli import main
from tests.compatibility.released_files import NOTIFICATION_ID, RELEASES

CASES = [
    pytest.param(release, notebook, id=f"{release.version}-{notebook.stem}")
    for release in RELEASES
    for notebook in release.list_notebooks()
]


def read_code_cells(notebook):
    """Return the source of the parameters cell, which is the first, and those of the others."""
    cells = json.loads(notebook.read_text("utf-8"))["cells"]
    parameters_cell, *other_cells = (cell for cell in cells if cell["cell_type"] == "code")
    assert "parameters" in parameters_cell["metadata"]["tags"]
    return "".join(parameters_cell["source"]), ["".join(cell["source"]) for cell in other_cells]


def read_parameters(notebook):
    """Return the default value of each parameter."""
    defaults = {}
    exec(read_code_cells(notebook)[0], {}, defaults)
    return defaults


def execute_notebook(notebook, parameters):
    """Execute the cells in this process, and return their variables."""
    variables = read_parameters(notebook) | parameters
    for source in read_code_cells(notebook)[1]:
        exec(compile(source, notebook, "exec"), variables)
    return variables


@pytest.mark.parametrize(("release", "notebook"), CASES)
def test_released_notebook_finishes_clean(release, notebook, open_released_environment, request):
    open_released_environment(is_repaired=True)
    if notebook.stem in ("doctor", "repush"):
        request.getfixturevalue("released_gateway")
    release.copy_run(release.repair_run)
    parameters = {
        "backfill": {"live": True},
        "doctor": {"sample": 5},
        "investigate": {"id": NOTIFICATION_ID},
        "reconcile": {"comments": True},
        "repair": {"live": True},
        "repush": {"kind": "organization", "live": True, "rate": 6000},
        "takedown": {"record_id": release.hidden_document_id, "ticket": "OPS-1", "live": True},
        "undo": {"run_id": release.repair_run},
    }

    variables = execute_notebook(notebook, parameters[notebook.stem])

    jobs_by_variable = {"run": notebook.stem}
    if notebook.stem == "takedown":
        jobs_by_variable = {"repair": "repair", "verification": "reconcile"}
    for variable, job in jobs_by_variable.items():
        result = variables[variable].result
        assert (result.job, result.status) == (job, "clean")


def test_shipped_notebooks_keep_released_parameters_and_defaults(release):
    assert main(["notebooks", "shipped"]) == 0

    for notebook in release.list_notebooks():
        shipped_parameters = read_parameters(Path("shipped", notebook.name))
        assert read_parameters(notebook).items() <= shipped_parameters.items()
