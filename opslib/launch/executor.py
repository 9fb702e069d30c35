"""Runs a notebook with papermill, in a kernel that is already starting."""

from collections.abc import Callable, Mapping
from typing import Any

import papermill
from nbformat import NotebookNode
from papermill.exceptions import PapermillExecutionError

from opslib import errors
from opslib.launch.kernel import IsolatedKernelManager, SignalForwarder
from opslib.launch.notebooks import fix_cell_statuses
from opslib.report.notebook import CODE_ERRORS

_STARTUP_TIMEOUT_SECONDS = 120
_KERNEL_SPEC = frozendict(name="python3", display_name="Python 3", language="python")


class NotebookExecutor:
    """Papermill returns no notebook after an error, so nbclient's hooks keep it in `notebook`."""

    def __init__(
        self,
        notebook: NotebookNode,
        forwarder: SignalForwarder,
        save_progress: Callable[[NotebookNode], None],
    ) -> None:
        self.notebook = notebook
        self._forwarder = forwarder
        self._save_progress = save_progress

    def run_cells(self, kernel: IsolatedKernelManager, parameters: Mapping[str, Any]) -> None:
        """Raise OpsError if the notebook does not reach its end."""
        notebook = self.notebook
        notebook.metadata.pop("papermill", None)
        notebook.metadata["kernelspec"] = dict(_KERNEL_SPEC)
        # The values of an earlier papermill run must not apply to this one.
        _remove_tagged_cells(notebook, "injected-parameters")

        def start_cell(**_: object) -> None:
            self._forwarder.process = kernel.process
            if self._forwarder.has_received_signal:
                raise errors.OpsError("The notebook was interrupted.")
            self._save_progress(self.notebook)  # this is what a kill leaves

        try:
            papermill.execute_notebook(
                notebook,
                None,
                dict(parameters),
                progress_bar=False,
                start_timeout=_STARTUP_TIMEOUT_SECONDS,
                km=kernel,
                on_notebook_start=self._keep_notebook,
                on_cell_execute=start_cell,
            )
        except PapermillExecutionError as error:
            raise _translate_cell_error(error) from None
        except RuntimeError:
            raise errors.OpsError(_describe_kernel_exit(kernel.process.poll())) from None
        finally:
            self._forwarder.process = None
            _remove_tagged_cells(self.notebook, "papermill-error-cell-tag")  # we add our own header
            fix_cell_statuses(self.notebook)

    def _keep_notebook(self, notebook: NotebookNode) -> None:
        del notebook.metadata.papermill["input_path"]  # a second copy of the input notebook
        self.notebook = notebook


def _remove_tagged_cells(notebook: NotebookNode, tag: str) -> None:
    notebook.cells = [cell for cell in notebook.cells if tag not in cell.metadata.get("tags", [])]


def _translate_cell_error(error: PapermillExecutionError) -> errors.OpsError:
    """Quote the message only if it cannot contain a row."""
    error_type = getattr(errors, error.ename, None)
    if isinstance(error_type, type) and issubclass(error_type, errors.OpsError):
        return error_type(error.evalue)
    message = f": {error.evalue}" if error.ename in CODE_ERRORS else ""
    return errors.OpsError(
        f"Cell [{error.exec_count}] of the notebook raised {error.ename}{message}."
    )


def _describe_kernel_exit(exit_code: int | None) -> str:
    if exit_code is None:
        return "The notebook's kernel did not respond."
    if exit_code < 0:
        return f"The notebook's kernel was killed by signal {-exit_code}. Did memory run out?"
    return f"The notebook's kernel exited with code {exit_code}."
