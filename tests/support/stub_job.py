"""A job that needs no system and fails on request, and a notebook for it."""

import logging
import os
import signal
from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from opslib.errors import ReadError
from opslib.jobs.base import Job, register_step
from opslib.jobs.outcome import RecordState, RunState
from opslib.jobs.parameters import WriteParameters
from opslib.model.kinds import DOCUMENTS
from opslib.report.elements import Table, View
from opslib.runs.tables import FindingRow, create_findings_frame

ROOT = Path(__file__).parents[2]
ROW_TEXT = "a sentence from somebody's comment"
STUB_IMPORT = "from tests.support.stub_job import StubJob"


class StubParameters(WriteParameters):
    act: str = "nothing"
    """Any of drift, refuse, crash, wait and die, comma-separated."""


class StubJob(Job[StubParameters]):
    name = "stub"
    parameters_model = StubParameters

    @register_step
    def compare_rows(self):
        logging.getLogger("opslib.stub").info("[stub] comparing")
        rows = [FindingRow("a" * 24, "documents", "eagleOnly", "Site plan")]
        self.findings = create_findings_frame(rows if "drift" in self.parameters.act else [])
        return View(Table("Findings", self.findings))

    @register_step
    def write_rows(self):
        match self.parameters.act.split(",")[-1]:
            case "refuse":
                raise ReadError("Eagle sent half a page.")
            case "crash":
                raise KeyError(ROW_TEXT)
            case "wait":
                Path("waiting").write_text(str(os.getpid()))
                self.context.clock.sleep(120)
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
        return View(f"Rows were written by {self.result.run}.")

    def _list_steps(self):
        return [("compare_rows",), ("write_rows",)]

    def _get_state(self):
        return RunState(
            records=[
                RecordState(DOCUMENTS, key, is_unresolved=True, is_drift=True)
                for key in self.findings["id"]
            ],
            compared_count=1 if ("compare_rows",) in self._step_results else None,
            summary=[f"[stub] live={self.parameters.live}"],
            description="One row drifted." if len(self.findings) else "No row drifted.",
        )


def write_cells(path, parameters, *sources):
    """Write a notebook with a parameters cell and `sources`. A source in `## ` is a heading."""
    cells = [new_code_cell(parameters, metadata={"tags": ["parameters"]})]
    cells += [(new_markdown_cell if s.startswith("## ") else new_code_cell)(s) for s in sources]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
    return path


def write_notebook(path, *, last="run.finish()"):
    return write_cells(
        path,
        'live = False\nact = "nothing"\nreason = None\nticket = None',
        f"{STUB_IMPORT}\n\nrun = StubJob.start(live=live, act=act, reason=reason)\nrun.opening",
        "## Compare",
        "run.compare_rows()",
        "## Write",
        "run.write_rows()",
        "## The end",
        last,
    )
