"""The base class of every job: the order of its steps, and how a run starts and ends."""

import atexit
import sqlite3
from collections.abc import Callable, Iterator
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
from opslib.jobs.outcome import RunOutcome, RunProgress
from opslib.jobs.parameters import Parameters
from opslib.report.elements import View
from opslib.report.notebook import Notebook, StepOutput, build_step_notebook
from opslib.report.run_views import build_closing_view, build_opening_view
from opslib.runs.directory import RunDirectory
from opslib.runs.result import Result
from opslib.runs.tables import create_findings_frame
from opslib.runtime import ipython, signals
from opslib.runtime.garbage_collection import reduce_collection_frequency
from opslib.runtime.ipython import suppress_traceback
from opslib.runtime.logs import configure_logging

type StepKey = tuple[str, ...]
"""A method's name and its arguments, such as `("apply", "comments")`."""

_START_STEP: StepKey = ("start",)
_FINISH_STEP: StepKey = ("finish",)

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
                other_job._finalize_run(RunOutcome("interrupted", message), alert=False)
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
                outcome = self._build_outcome()
                self.context.save_findings(self.findings)
            self._finalize_run(outcome)
            self._step_results[_FINISH_STEP] = None
        if ipython.is_in_kernel():
            footer = self.context.describe_record()
            is_in_lab = ipython.is_interactive_kernel()
            view = build_closing_view(self.result, *footer, is_interactive=is_in_lab)
            ipython.display_view(view)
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

    def _build_progress(self) -> RunProgress:
        """Return what the steps so far have done. Called at any time after `_prepare_run`."""
        return RunProgress()

    def _build_outcome(self) -> RunOutcome:
        """Set `findings`, and return the outcome. Called after the last step."""
        raise NotImplementedError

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
            self._start_arguments = self.parameters.model_dump(mode="json", exclude_defaults=True)
            if ipython.is_interactive_kernel():
                variables = ipython.get_user_variables()
                names = (
                    name for name in values.keys() & variables if variables[name] is values[name]
                )
                self._start_variables = {name: copy(values[name]) for name in names}
            self.context.record_parameters(**self.parameters.model_dump(mode="json"))
            self._prepare_run()
            self._is_prepared = True
            self.context.save_progress(self._build_progress())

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
        except KeyboardInterrupt as interrupt:
            self._step_error = key, interrupt
            self._finalize_early(RunOutcome("interrupted", "The run was interrupted."))
            raise suppress_traceback(interrupt) from None
        except Exception as error:
            sanitized = sanitize_exception(error)
            self._step_error = key, sanitized
            self._finalize_early(
                RunOutcome("failed", str(sanitized), exit_code=sanitized.exit_code)
            )
            raise suppress_traceback(sanitized) from None
        finally:
            self.context.progress.close()

    def _finalize_early(self, outcome: RunOutcome) -> None:
        """End the run, and keep a finished comparison. A live run's is out of date by now."""
        if len(self.findings) and not self.result.is_live:
            with suppress(OSError, sqlite3.Error), signals.ignore_signals():
                self.context.save_findings(self.findings)
        self._finalize_run(outcome)

    def _finalize_at_exit(self) -> None:
        message = "The program ended before the run finished."
        with suppress(OpsError):
            self._finalize_early(RunOutcome("interrupted", message))

    def _finalize_run(self, outcome: RunOutcome, *, alert: bool = True) -> None:
        if self.result.status == "running":
            atexit.unregister(self._finalize_at_exit)
            progress = self._build_progress() if self._is_prepared else RunProgress()
            self.context.finalize_run(outcome, progress, self._build_notebook, alert=alert)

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
