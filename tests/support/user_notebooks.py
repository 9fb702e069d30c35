"""Runs a user's notebook with `opslib run`."""

import json
from pathlib import Path

from opslib.cli import main
from tests.support.stub_job import write_cells


def run_user_notebook(parameters, *sources, arguments=(), edit=lambda notebook: None):
    """Return the exit code. `edit(notebook)` may change the notebook's JSON before it runs."""
    path = write_cells(Path("own.ipynb"), parameters, *sources)
    notebook = json.loads(path.read_text())
    edit(notebook)
    path.write_text(json.dumps(notebook))
    return main(["run", str(path), *arguments])
