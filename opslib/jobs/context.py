"""One run's directory, connections, locks and journal."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from opslib.common.clock import Clock
from opslib.common.redaction import sanitize_exception
from opslib.demi.public_client import PublicClient, open_public_client
from opslib.demi.rows import RowReader
from opslib.demi.store import Store, open_store
from opslib.eagle.source import Source, SourceUsage, open_source
from opslib.errors import OpsError, UsageError
from opslib.jobs.notebook_records import NotebookRecords
from opslib.jobs.outcome import RunState
from opslib.jobs.result_log import ResultLog
from opslib.model.comparison import AccessPolicy
from opslib.report.notebook import AUDIT_RECORD_VARIABLE, Notebook
from opslib.report.record import finalize_record, save_result, send_alert
from opslib.runs import pairing
from opslib.runs.alerts import format_startup_alert
from opslib.runs.checkpoints import BackfillCheckpoint
from opslib.runs.directory import PARENT_RUN_VARIABLE, RUN_DIRECTORY_VARIABLE, RunDirectory
from opslib.runs.journal import Journal, JournalHeader
from opslib.runs.lock import acquire_lock, acquire_state_lock
from opslib.runs.manifest import get_manifest_digest
from opslib.runs.result import COMPARING_JOBS
from opslib.runs.tables import DiffSpool, write_findings
from opslib.runtime import ipython, signals
from opslib.runtime.ipython import suppress_traceback
from opslib.runtime.progress import ProgressBar
from opslib.settings import MirrorSettings, get_source_settings_type, require_settings
from opslib.sync.compare.comparator import Comparator
from opslib.sync.engine import SyncEngine
from opslib.sync.writer import ChangeWriter

log = logging.getLogger(__name__)


def create_run_context(job_name: str, clock: Clock, store: Store | None) -> RunContext:
    """Create a run's directory and context. If that fails, post the alert that no run can post."""
    has_launcher = RUN_DIRECTORY_VARIABLE in os.environ or PARENT_RUN_VARIABLE in os.environ
    try:
        if _is_in_audit_notebook():
            raise UsageError("This is an audit record. Get a new copy with: opslib notebooks DIR")
        return RunContext(job_name, clock, store)
    except Exception as error:
        sanitized = sanitize_exception(error)
        if not has_launcher:
            send_alert(format_startup_alert(job_name, sanitized.exit_code))
        raise suppress_traceback(sanitized) from None


def _is_in_audit_notebook() -> bool:
    # JupyterLab starts a kernel in its notebook's directory.
    is_in_run_directory = ipython.is_interactive_kernel() and RunDirectory(Path()).has_run_files
    return is_in_run_directory or AUDIT_RECORD_VARIABLE in ipython.get_user_variables()


class RunContext:
    """`store` replaces the connection to the mirror that the environment names."""

    def __init__(self, job_name: str, clock: Clock, store: Store | None) -> None:
        launched_path = os.environ.pop(RUN_DIRECTORY_VARIABLE, None)
        now = clock.now()
        self.clock = clock.create_child(stop_when=ipython.is_orphaned)
        self.is_launched = launched_path is not None
        """Whether `opslib JOB` runs this kernel. It then saves the record and posts the alert."""
        self.directory = (
            RunDirectory(Path(launched_path))
            if launched_path
            else RunDirectory.create_for_job(job_name, now)
        )
        self.result = self.directory.begin_run(job_name, now)
        self.progress = ProgressBar()
        self.diffs = DiffSpool()
        self.log = ResultLog(self.diffs)
        """Of a job that compares the two sides."""
        self._notebook_records = None
        if parent_run := self.result.related_runs.get("notebook"):
            self._notebook_records = NotebookRecords(self.directory.path.parent / parent_run)
            self.log.watched_keys = self._notebook_records.list_keys()
        self.resources = ExitStack()
        """Locks, files and clients, closed when the run ends for any reason."""
        if ipython.is_in_kernel():
            self.resources.enter_context(signals.interrupt_when_orphaned(self.clock))
        self.has_given_store = store is not None
        self._given_store = store

    @property
    def run_name(self) -> str:
        return self.result.run

    @property
    def has_parent(self) -> bool:
        """Whether `opslib run` runs this kernel. It then posts one alert for all its jobs."""
        return "notebook" in self.result.related_runs

    @property
    def environment(self) -> Mapping[str, str]:
        """System name to identity, for the systems that this run has opened."""
        return self.result.environment

    @cached_property
    def source(self) -> Source:
        source = self.resources.enter_context(closing(open_source(self.clock)))
        self.record_systems(eagle=source.info.identity)
        self.resources.callback(self._record_source_usage, source)
        return source

    @cached_property
    def store(self) -> Store:
        settings = MirrorSettings.load()
        self.record_systems(mirror=settings.identity)
        store = self._given_store or open_store(settings, self.clock)
        if store is not self._given_store:
            self.resources.callback(store.close)
        self.resources.callback(
            self._record_store_usage, store, store.requests, store.request_units
        )
        return store

    def create_engine(
        self,
        *,
        policy: AccessPolicy | None = None,
        project: str | None = None,
        comparator_type: type[Comparator] = Comparator,
    ) -> SyncEngine:
        require_settings(get_source_settings_type(), MirrorSettings)
        return SyncEngine(
            self.store,
            self.source,
            clock=self.clock,
            progress=self.progress,
            policy=policy,
            project=project,
            comparator_type=comparator_type,
        )

    def open_public_client(self) -> PublicClient | None:
        """Return a client for DEMI's public API, or None if DEMI_PUBLIC_BASE is not set."""
        if client := open_public_client(self.clock, RowReader(self.store)):
            self.resources.callback(client.close)
            self.record_systems(public=client.identity)
        return client

    def open_writer(self, check_source: Callable[[], None] | None = None) -> ChangeWriter:
        """Lock the mirror against other live runs on this host, and journal every write."""
        store, mirror = self.store, self.environment["mirror"]
        self.resources.enter_context(acquire_lock(f"the mirror {mirror}", run=self.directory.path))
        header = JournalHeader(run=self.run_name, mirror=mirror)
        return ChangeWriter(
            store, self.clock, Journal(self.directory.journal_file, header), check_source
        )

    def lock_state_file(self, path: Path) -> None:
        self.resources.enter_context(acquire_state_lock(path, run=self.directory.path))

    def open_checkpoint(
        self, path: Path, *, since: datetime | None, live: bool
    ) -> BackfillCheckpoint:
        if live:
            self.lock_state_file(path)
            if path.parent.is_dir() and not os.access(path.resolve().parent, os.W_OK):
                raise UsageError(f"Cannot write in {path.parent}. Name another file with --state.")
        return BackfillCheckpoint(path, self.environment, since)

    def check_pairing(self, *, live: bool = False, force: bool = False) -> str:
        """Return a warning if the mirror is paired with another source. A live run raises."""
        can_write = "live" in self.result.parameters
        return pairing.check_pairing(self._pairing, live=live, force=force, any_type=can_write)

    def save_pairing(self, *, force: bool = False) -> None:
        pairing.save_pairing(self._pairing, force=force)

    def record_systems(self, **identities: str) -> None:
        for name, identity in identities.items():
            if self.environment.get(name) != identity:
                log.info("[%s] %s: %s", self.result.job, name, identity)
        self.result.environment.update(identities)

    def record_parameters(self, **values: Any) -> None:
        self.result.parameters.update(values)

    def track_push_usage(self, get_usage: Callable[[], SourceUsage]) -> None:
        """Add the requests to DEMI's gateway to the run's cost when it ends."""

        def record_usage() -> None:
            self.result.cost.push_requests = self._add_throttling(get_usage())

        self.resources.callback(record_usage)

    def save_findings(self, findings: pd.DataFrame, state: RunState) -> None:
        write_findings(self.directory.findings_file, findings)
        self.diffs.write(self.directory.diffs_file)
        if self._notebook_records and self.result.job in (*COMPARING_JOBS, "takedown"):
            self._notebook_records.update_records(
                self.result, state.records, self.log.agreeing_records
            )

    def describe_record(self) -> list[str]:
        """Return the report's path and the manifest's digest, if this process saved them."""
        digest = get_manifest_digest(self.directory)
        return (
            [f"Report: {self.directory.report_file}", f"Manifest SHA-256: {digest}"]
            if digest
            else []
        )

    def save_record(self, build_notebook: Callable[[], Notebook], *, alert: bool) -> None:
        """Save the record of the run, which has ended, or leave that to its launcher."""
        try:
            if self.is_launched and not ipython.is_orphaned():
                save_result(self.directory, self.result)  # the launcher has the notebook
            else:
                notebook = None if self.is_launched else build_notebook()
                finalize_record(self.directory, self.result, notebook, alert=alert)
        except OpsError as error:
            raise suppress_traceback(error) from None
        if not ipython.is_in_kernel():  # a notebook displays it instead
            for line in self.describe_record():
                log.info("[%s] %s", self.result.job, line)

    @cached_property
    def _pairing(self) -> pairing.Pairing:
        return pairing.Pairing(
            target=self.environment["mirror"],
            source_name=self.source.info.name,
            source_identity=self.source.info.identity,
            run=self.run_name,
        )

    def _record_source_usage(self, source: Source) -> None:
        request_count = self._add_throttling(source.usage)
        self.result.cost.eagle_requests = request_count if source.info.name == "api" else 0

    def _add_throttling(self, usage: SourceUsage) -> int:
        """Add the throttling in `usage` to the cost, and return its request count."""
        self.result.cost.throttled += usage.throttled
        self.result.cost.waited_seconds += round(usage.waited_seconds, 1)
        return usage.requests

    def _record_store_usage(self, store: Store, start_requests: int, start_units: float) -> None:
        self.result.cost.mirror_requests = store.requests - start_requests
        self.result.cost.request_units = round(store.request_units - start_units, 1)
