"""Runs a notebook's cells with papermill, in a kernel that is already starting."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import papermill
from nbclient.exceptions import CellExecutionError
from nbformat import NotebookNode
from papermill.clientwrap import PapermillNotebookClient
from papermill.engines import NotebookExecutionManager
from papermill.parameterize import parameterize_notebook

from opslib import errors
from opslib.launch.kernel import IsolatedKernelManager, SignalForwarder
from opslib.report.audit_notebook import CODE_ERRORS

_STARTUP_TIMEOUT_SECONDS = 120
_silent_logger = logging.Logger("papermill", logging.CRITICAL + 1)


class NotebookExecutor(NotebookExecutionManager):  # type: ignore[misc]
    """Papermill's bookkeeping, with cell states that stay correct after an interrupt."""

    def __init__(
        self,
        notebook: NotebookNode,
        parameters: Mapping[str, Any],
        save_progress: Callable[[NotebookNode], None],
    ) -> None:
        super().__init__(_inject_parameters(notebook, parameters), progress_bar=False)
        self._save_progress = save_progress
        self.error: errors.OpsError | None = None
        """Why the notebook did not reach its end."""

    def run_cells(self, kernel: IsolatedKernelManager, forwarder: SignalForwarder) -> None:
        client = PapermillNotebookClient(
            self, km=kernel, log=_silent_logger, startup_timeout=_STARTUP_TIMEOUT_SECONDS
        )
        self.notebook_start()
        try:
            client.start_new_kernel_client()
            for index, cell in enumerate(self.nb.cells):
                forwarder.process = kernel.process
                if forwarder.has_received_signal:
                    break
                self._run_cell(client, cell, index)
        except CellExecutionError as error:
            self.error = _translate_cell_error(error, client.code_cells_executed)
        except RuntimeError:
            self.error = errors.OpsError(_describe_kernel_exit(kernel.process.poll()))
        finally:
            forwarder.process = None
            if client.kc is not None:
                client.kc.stop_channels()
            end_time = self.now()
            self.nb.metadata.papermill.end_time = end_time.isoformat()
            self.nb.metadata.papermill.duration = (end_time - self.start_time).total_seconds()

    def save(self, **_: object) -> None:
        """Save while a code cell runs, which is what a kill leaves. The launcher saves last."""
        code_cells = (cell for cell in self.nb.cells if cell.cell_type == "code")
        if any(cell.metadata.papermill["status"] == self.RUNNING for cell in code_cells):
            self._save_progress(self.nb)
        self.last_save_time = self.now()

    def _run_cell(self, client: PapermillNotebookClient, cell: NotebookNode, index: int) -> None:
        self.cell_start(cell, index)
        try:
            client.execute_cell(cell, index)
        except Exception:
            self.cell_exception(cell, index)
            raise
        finally:
            self.cell_complete(cell, index)


def _inject_parameters(notebook: NotebookNode, parameters: Mapping[str, Any]) -> NotebookNode:
    notebook.metadata["papermill"] = {"parameters": {}, "version": papermill.__version__}
    notebook.metadata["kernelspec"] = {
        "name": "python3",
        "display_name": "Python 3",
        "language": "python",
    }
    for cell in notebook.cells:
        cell.metadata.setdefault("tags", [])
    if not parameters:  # the values of an earlier papermill run must not apply to this one
        notebook.cells = [c for c in notebook.cells if "injected-parameters" not in c.metadata.tags]
        return notebook
    parameterized: NotebookNode = parameterize_notebook(notebook, dict(parameters))
    return parameterized


def _translate_cell_error(error: CellExecutionError, cell_number: int) -> errors.OpsError:
    """Quote the message only if it cannot contain a row."""
    error_type = getattr(errors, error.ename, None)
    if isinstance(error_type, type) and issubclass(error_type, errors.OpsError):
        return error_type(error.evalue)
    message = f": {error.evalue}" if error.ename in CODE_ERRORS else ""
    return errors.OpsError(f"Cell [{cell_number}] of the notebook raised {error.ename}{message}.")


def _describe_kernel_exit(exit_code: int | None) -> str:
    if exit_code is None:
        return "The notebook's kernel did not respond."
    if exit_code < 0:
        return f"The notebook's kernel was killed by signal {-exit_code}. Did memory run out?"
    return f"The notebook's kernel exited with code {exit_code}."
