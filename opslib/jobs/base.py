"""The base class of every job: the order of its steps, and how a run starts and ends."""

import atexit
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import wraps
from typing import Any, ClassVar, Concatenate, Self, cast

import pandas as pd

from opslib.common.clock import Clock
from opslib.common.redaction import sanitize_exception
from opslib.demi.store import Store
from opslib.errors import NotCleanError, OpsError, StepOrderError
from opslib.jobs.context import RunContext, create_run_context
from opslib.jobs.next_steps import build_step
from opslib.jobs.outcome import RunInterrupted, RunState, record_outcome, record_state
from opslib.jobs.parameters import Parameters
from opslib.report.elements import View
from opslib.report.notebook import Notebook, StepOutput, build_step_notebook
from opslib.report.run_views import build_closing_view, build_opening_view
from opslib.runs.directory import RunDirectory
from opslib.runs.result import NextStep, Result, StepPurpose
from opslib.runs.tables import create_findings_frame
from opslib.runtime import ipython, signals
from opslib.runtime.garbage_collection import reduce_collection_frequency
from opslib.runtime.ipython import suppress_traceback
from opslib.runtime.logs import configure_logging

type StepKey = tuple[str, ...]
"""A method's name and its arguments, such as `("apply", "comments")`."""

_START_STEP: StepKey = ("start",)
_FINISH_STEP: StepKey = ("finish",)
_FLAG = re.compile(r'"opslib [^"]*"|--([a-z][a-z-]*)')

_kernel_jobs: dict[str, Job[Any]] = {}
"""The latest run of each job in this kernel."""


def register_step[J: Job[Any], **A, R](
    method: Callable[Concatenate[J, A], R],
) -> Callable[Concatenate[J, A], R]:
    """Make a method a step: it runs once, in order, and a failure ends the run."""

    @wraps(method)
    def run_step(job: J, /, *args: A.args, **kwargs: A.kwargs) -> R:
        key = (method.__name__, *map(str, (*args, *kwargs.values())))
        job._check_current()
        if key not in job._step_results:
            job._check_step_order(key)
            with job._finalize_on_error(key):
                job.context.clock.raise_if_cancelled()
                job._step_results[key] = method(job, *args, **kwargs)
        return cast(R, job._step_results[key])

    return run_step


class Job[P: Parameters]:
    """One run of one job. `start` it, call its steps in order, and `finish` it."""

    name: ClassVar[str]
    parameters_model: type[P]
    parameters: P

    def __init__(self, context: RunContext) -> None:
        self.context = context
        self.findings: pd.DataFrame = create_findings_frame([])
        """The rows of findings.csv."""
        self._step_results: dict[StepKey, object] = {}
        self._step_error: tuple[StepKey, BaseException] | None = None
        self._start_arguments: dict[str, Any] = {}
        self._start_variables: dict[str, Any] = {}
        """The notebook's variables that were passed to `start`, with their values at that time."""
        self._is_prepared = False
        self._is_superseded = False

    @classmethod
    def start(
        cls, *, clock: Clock | None = None, store: Store | None = None, **parameters: Any
    ) -> Self:
        """Check the parameters and settings, and create the run directory.

        `store` replaces the connection to the mirror that the environment names, for example
        to pass an Azure credential of your own.
        """
        configure_logging()
        previous_job = _kernel_jobs.get(cls.name)
        for other_job in _kernel_jobs.values():
            if other_job is previous_job or other_job.result.is_live:  # a live run has the lock
                message = "A new run was started before this one finished."
                other_job._finalize_run(RunInterrupted(message), alert=False)
        try:
            job = cls(create_run_context(cls.name, clock or Clock(), store))
            job._start_run(parameters)
        except BaseException:
            if previous_job:  # the notebook's variable still refers to it
                previous_job._is_superseded = True
            raise
        return job

    @classmethod
    def run(cls, **options: Any) -> Self:
        """Start, run every step and finish. Drift does not raise: see `result.exit_code`."""
        job = cls.start(**options)
        job.run_remaining_steps()
        return job

    def run_remaining_steps(self) -> None:
        """Run each step that has not run yet, and finish. Drift does not raise."""
        for name, *arguments in self._list_steps():
            getattr(self, name)(*arguments)
        with suppress(NotCleanError):
            self.finish()

    def finish(self) -> None:
        """Save the run's record, and raise a one-line error unless the run is clean."""
        self._check_current()
        if _FINISH_STEP not in self._step_results:
            self._check_open()
            with self._finalize_on_error(_FINISH_STEP):
                if missing := [key for key in self._list_steps() if key not in self._step_results]:
                    raise StepOrderError(f"{_format_step(missing[0])} never ran. Start again.")
            self._finalize_run(None)
            self._step_results[_FINISH_STEP] = None
        self._display_outcome()
        status, context = self.result.status, self.context
        if (
            status == "clean"
            or context.is_launched
            or (status == "attention" and context.has_parent)
        ):
            return
        error_type = NotCleanError if status == "attention" else OpsError
        raise suppress_traceback(error_type(f"{self.result.verdict} See {self.folder.path}"))

    @property
    def diffs(self) -> pd.DataFrame:
        """The rows of diffs.csv."""
        return self.context.diffs.frame

    @property
    def result(self) -> Result:
        return self.context.result

    @property
    def folder(self) -> RunDirectory:
        return self.context.directory

    @property
    def opening(self) -> View:
        """The run's name, systems and parameters."""
        return build_opening_view(self.result)

    def _prepare_run(self) -> None:
        """Check the settings and take the locks."""

    def _list_steps(self) -> list[StepKey]:
        """Return the steps that the parameters select, in order."""
        raise NotImplementedError

    def _get_state(self) -> RunState:
        """Return what the steps have established. Called at any time after `_prepare_run`."""
        raise NotImplementedError

    def _close_records(self) -> pd.DataFrame:
        """Mark what a live run has not written as left, and return the rows of findings.csv."""
        return self.findings

    def _list_next_steps(self, *, is_finished: bool) -> Iterable[NextStep]:
        """Return the steps for what the run leaves. One that resumes it is added before them."""
        return ()

    def _get_resume_parameters(self) -> dict[str, Any]:
        return self.parameters.given_values

    def _start_run(self, values: dict[str, Any]) -> None:
        atexit.register(self._finalize_at_exit)
        ipython.display_run_directory(self.folder.path)
        if ipython.is_in_kernel():
            _kernel_jobs[self.name] = self
        with self._finalize_on_error(_START_STEP):
            injected, declared = ipython.find_injected_names()
            self.parameters = self.parameters_model.validate_values(
                values, injected=injected, declared=declared
            )
            self._start_arguments = self.parameters.given_values
            if ipython.is_interactive_kernel():
                variables = ipython.get_user_variables()
                names = (
                    name for name in values.keys() & variables if variables[name] is values[name]
                )
                self._start_variables = {name: copy(values[name]) for name in names}
            self.context.record_parameters(**self.parameters.model_dump(mode="json"))
            self._prepare_run()
            self._is_prepared = True
            self._save_progress()

    def _check_current(self) -> None:
        """Raise if the notebook's parameters cell no longer describes this run."""
        if self._is_superseded:
            message = "The last start() failed, and this is an earlier run. Start again."
            raise suppress_traceback(StepOrderError(message))
        variables = ipython.get_user_variables() if self.result.status == "running" else {}
        for name, value in self._start_variables.items():
            if variables.get(name, value) != value:
                message = (
                    f"{name} has changed since this run started with {name} = {value!r}. "
                    "Run the start() cell again, or restore the value."
                )
                raise suppress_traceback(StepOrderError(message))

    def _check_open(self) -> None:
        if self.result.status != "running":
            message = f"This run is over. {self.result.verdict} Start a new one."
            raise suppress_traceback(StepOrderError(message))

    def _check_step_order(self, key: StepKey) -> None:
        self._check_open()
        steps = self._list_steps()
        next_key = next((step for step in steps if step not in self._step_results), key)
        if key in steps and next_key != key:
            message = f"{_format_step(next_key)} must run before {_format_step(key)}."
            raise suppress_traceback(StepOrderError(message))

    @contextmanager
    def _finalize_on_error(self, key: StepKey) -> Iterator[None]:
        ipython.set_current_run_name(self.result.run)
        try:
            with signals.interrupt_on_sigterm(), reduce_collection_frequency():
                yield
        except (KeyboardInterrupt, Exception) as raised_error:
            with signals.ignore_signals():
                if isinstance(raised_error, Exception):
                    error = self._rename_flags(sanitize_exception(raised_error))
                    self._step_error = key, error
                else:
                    error, self._step_error = (
                        RunInterrupted("The run was interrupted."),
                        (key, raised_error),
                    )
                self.context.progress.close()
                self._finalize_run(error)
                if self._is_prepared:
                    self._display_outcome()
            raise suppress_traceback(self._step_error[1]) from None
        finally:
            self.context.progress.close()

    def _rename_flags(self, error: OpsError) -> OpsError:
        """In JupyterLab, make `error` name parameters instead of flags, except in a command."""
        if ipython.is_interactive_kernel():
            message = _FLAG.sub(
                lambda match: (match[1] or "").replace("-", "_") or match[0], str(error)
            )
            error.args = (message,)
        return error

    def _display_outcome(self) -> None:
        if ipython.is_in_kernel():
            footer, is_in_lab = self.context.describe_record(), ipython.is_interactive_kernel()
            ipython.display_view(build_closing_view(self.result, *footer, is_interactive=is_in_lab))

    def _save_progress(self) -> None:
        """Write result.json while the run is running, so that a kill does not lose its state."""
        record_state(self.result, self._get_state())
        self.result.next_steps = [self._build_resume_step()]
        self.folder.write_result(self.result)

    def _build_resume_step(self) -> NextStep:
        is_live = self.result.is_live
        description = (
            "Run it again: it writes only what is still due." if is_live else "Run it again."
        )
        return build_step(
            StepPurpose.RESUME, description, self.name, **self._get_resume_parameters()
        )

    def _finalize_at_exit(self) -> None:
        with suppress(OpsError):
            self._finalize_run(RunInterrupted("The program ended before the run finished."))

    def _finalize_run(self, error: OpsError | None, *, alert: bool = True) -> None:
        """End the run. A finished, a failed and an interrupted one save the same files."""
        if self.result.status != "running":
            return
        atexit.unregister(self._finalize_at_exit)
        context, state = self.context, RunState()
        steps: list[NextStep] = []
        context.clock.stop()
        with signals.ignore_signals():
            if self._is_prepared:
                self.findings, state = self._close_records(), self._get_state()
            try:
                with context.resources:  # closes the journal, the locks and the connections
                    if self._is_prepared:
                        steps += self._list_next_steps(is_finished=not (error or state.problem))
                        context.save_findings(self.findings, state)
            except Exception as save_error:
                error = error or sanitize_exception(save_error)
            record_outcome(self.result, state, error, context.clock.now())
            # After a usage error, the same command would fail again.
            if self._is_prepared and self.result.exit_code == OpsError.exit_code:
                steps.insert(0, self._build_resume_step())
            self.result.next_steps = steps
            context.save_record(self._build_notebook, alert=alert)

    def _build_notebook(self) -> Notebook:
        values = [*self._step_results.items(), *filter(None, [self._step_error])]
        steps = [
            StepOutput(_format_step(key), " ".join(key).replace("_", " ").capitalize(), value)
            for key, value in values
            if key != _START_STEP
        ]
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._start_arguments.items())
        return build_step_notebook(self.result, f"{type(self).__name__}.start({arguments})", steps)

    def __repr__(self) -> str:
        return f"<{self.name} {self.result.run}: {self.result.status}>"


def _format_step(key: StepKey) -> str:
    return f"{key[0]}({', '.join(map(repr, key[1:]))})"
