"""Users' copies of the 0.1.0 notebooks run under plain papermill."""

import pytest

from opslib.runs.directory import get_runs_root
from opslib.runs.history import list_stored_runs
from tests.compatibility.released_files import (
    NOTIFICATION_ID,
    RELEASED,
    REPAIR_RUN,
    copy_released_run,
)
from tests.support.processes import PAPERMILL, run_command

ARGUMENTS = {
    "backfill": "-p live True",
    "doctor": "-p sample 5",
    "investigate": f"-r id {NOTIFICATION_ID}",
    "reconcile": "-p comments True",
    "repair": "-p live True",
    "repush": "-p kind organization -p live True",
    "undo": f"-r run_id {REPAIR_RUN}",
}


@pytest.mark.parametrize("job", ARGUMENTS)
def test_released_notebook_finishes_clean(job, open_released_environment, released_gateway):
    open_released_environment(is_repaired=True)
    copy_released_run(REPAIR_RUN)

    notebook = RELEASED / "notebooks" / f"{job}.ipynb"
    process = run_command(PAPERMILL, notebook, "out.ipynb", *ARGUMENTS[job].split())

    assert process.returncode == 0, process.stderr
    result = list_stored_runs(get_runs_root())[0].result
    assert (result.job, result.status) == (job, "clean")
    assert result.run != REPAIR_RUN
