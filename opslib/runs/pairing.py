"""pairings.json: the Eagle that each mirror and each gateway belongs to.

A target (a mirror or a gateway) has at most one source identity per source name.
"""

from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict

from opslib.errors import OpsError, UsageError
from opslib.runs.atomic_files import read_model, write_model
from opslib.runs.directory import get_runs_root
from opslib.runs.history import FINISHED_STATUSES, StoredRun, list_stored_runs

PAIRINGS_FILE_NAME = "pairings.json"
LOCK_TIMEOUT_SECONDS = 30


class Pairing(BaseModel):
    """The source of one target, and the name of the run that paired them."""

    model_config = ConfigDict(frozen=True)

    target: str
    source_name: str
    """`api` or `mongodb`."""
    source_identity: str
    run: str


class _PairingsFile(BaseModel):
    format: Literal[1] = 1
    pairings: list[Pairing] = []


def find_pairing(target: str, source_name: str) -> Pairing | None:
    """Return the saved pairing of `target`, or else the one that its stored runs imply."""
    for pairing in _read_pairings():
        if (pairing.target, pairing.source_name) == (target, source_name):
            return pairing
    return _infer_api_pairing(target) if source_name == "api" else None


def find_conflicting_pairing(requested: Pairing) -> Pairing | None:
    """Return the pairing of `requested.target` if it names another source identity."""
    existing = find_pairing(requested.target, requested.source_name)
    return existing if existing and existing.source_identity != requested.source_identity else None


def format_conflict(existing: Pairing, requested: Pairing) -> str:
    """Return one sentence that names the target and both sources."""
    return (
        f"{existing.target} is paired with {existing.source_identity} (run {existing.run}), "
        f"but this run reads {requested.source_identity}."
    )


def require_pairing(requested: Pairing, *, force: bool) -> None:
    """Raise UsageError (exit 2) if the target has another source, unless `force` is set."""
    if not force and (existing := find_conflicting_pairing(requested)):
        raise UsageError(
            f"{format_conflict(existing, requested)} Nothing was written. Check the environment "
            "variables. If the source has moved, repeat the live run with --force."
        )


def save_pairing(requested: Pairing, *, force: bool = False) -> Pairing:
    """Pair the target if it has no pairing, or if `force` is set. Return the pairing in effect."""
    path = _get_pairings_path()
    try:
        with FileLock(path.with_name(f".{path.name}.lock"), timeout=LOCK_TIMEOUT_SECONDS):
            existing = find_pairing(requested.target, requested.source_name)
            keep_existing = existing is not None and (
                not force or existing.source_identity == requested.source_identity
            )
            effective = existing if existing and keep_existing else requested
            saved = _read_pairings()
            if effective not in saved:
                others = [pairing for pairing in saved if pairing != existing]
                write_model(path, _PairingsFile(pairings=[*others, effective]))
            return effective
    except Timeout:
        raise OpsError(f"Another run has had {path} locked for {LOCK_TIMEOUT_SECONDS} s.") from None
    except OSError as error:
        raise OpsError(f"{path} cannot be written ({error.strerror}).") from None


def _get_pairings_path() -> Path:
    return get_runs_root() / PAIRINGS_FILE_NAME


def _read_pairings() -> list[Pairing]:
    path = _get_pairings_path()
    if not path.exists():
        return []
    advice = "Restore it, or check the environment variables and delete it."
    return read_model(path, _PairingsFile, advice=advice).pairings


def _infer_api_pairing(mirror: str) -> Pairing | None:
    """Derive the pairing from the oldest qualifying run: opslib 0.1.0 saved no pairings.

    Its repush results name MongoDB by address alone, which does not identify a database.
    """
    for run in reversed(list_stored_runs(get_runs_root())):
        environment = run.result.environment
        api_url = environment.get("eagle", "")
        is_api_run = environment.get("mirror") == mirror and api_url.startswith("http")
        if is_api_run and _establishes_pairing(run):
            return Pairing(
                target=mirror, source_name="api", source_identity=api_url, run=run.result.run
            )
    return None


def _establishes_pairing(run: StoredRun) -> bool:
    """Return True for a live run that finished or wrote, or a full reconcile without drift."""
    result = run.result
    is_finished = result.status in FINISHED_STATUSES
    if result.parameters.get("live"):
        return is_finished or run.directory.journal_file.exists()
    return is_finished and result.job == "reconcile" and result.whole and result.drift == 0
