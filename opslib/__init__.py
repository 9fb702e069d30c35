"""Runbooks for the DEMI mirror of eagle-api."""

from opslib.errors import NotCleanError, OpsError, ReadError, StepOrderError, StoreError, UsageError

# Lazy, because the launcher needs no job class and pandas is slow to import.
lazy from opslib.extract.dataframes import read_records, read_rows
lazy from opslib.jobs.backfill import Backfill
lazy from opslib.jobs.doctor.job import Doctor
lazy from opslib.jobs.investigate.job import Investigate
lazy from opslib.jobs.reconcile import Reconcile
lazy from opslib.jobs.repair import Repair
lazy from opslib.jobs.repush.job import Repush
lazy from opslib.jobs.takedown.job import Takedown
lazy from opslib.jobs.undo.job import Undo

__all__ = [
    "Backfill",
    "Doctor",
    "Investigate",
    "NotCleanError",
    "OpsError",
    "ReadError",
    "Reconcile",
    "Repair",
    "Repush",
    "StepOrderError",
    "StoreError",
    "Takedown",
    "Undo",
    "UsageError",
    "read_records",
    "read_rows",
]
