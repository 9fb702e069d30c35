"""pairings.json: the Eagle that each mirror and each gateway belongs to.

A target (a mirror or a gateway) has at most one source identity per source name. The file is kept
in the runs directory and in the user's state directory, and a run must agree with both.
"""

import logging
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from platformdirs.unix import Unix
from pydantic import BaseModel, ConfigDict

from opslib.errors import OpsError, UsageError
from opslib.runs.directory import get_runs_root
from opslib.runs.files import read_model, write_model

log = logging.getLogger(__name__)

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


def find_pairings(target: str) -> list[Pairing]:
    return [p for path in _get_paths() for p in _read_pairings(path) if p.target == target]


def check_pairing(
    requested: Pairing, *, live: bool = False, force: bool = False, any_type: bool = False
) -> str:
    """Return a warning if the target is paired with another source, or else "".

    A live run gets a UsageError instead, unless `force` is set. With `any_type`, a target that is
    paired only with the other type of source is a conflict too.
    """
    pairings = find_pairings(requested.target)
    same_type = [p for p in pairings if p.source_name == requested.source_name]
    candidates = same_type or (pairings if any_type else [])
    existing = next((p for p in candidates if p.source_identity != requested.source_identity), None)
    if existing is None:
        return ""
    conflict = (
        f"{existing.target} is paired with {existing.source_identity} (run {existing.run}), "
        f"but this run reads {requested.source_identity}."
    )
    if not same_type:
        conflict += " A full reconcile from it that finds no drift pairs it too."
    if live and not force:
        raise UsageError(
            f"{conflict} Nothing was written. Check the environment variables. If the source has "
            "moved, --force on a live backfill, repair or repush pairs it anew."
        )
    return "" if live else conflict


def save_pairing(requested: Pairing, *, force: bool = False) -> None:
    """Pair the target, unless it has another source of that type and `force` is not set."""
    if not force and check_pairing(requested):
        return
    runs_path, state_path = _get_paths()
    _write_pairing(runs_path, requested)
    try:
        _write_pairing(state_path, requested)
    except OpsError as error:  # a service account may have no home directory
        log.warning("[opslib] %s Set XDG_STATE_HOME, or the pairing is in one file only.", error)


def _write_pairing(path: Path, requested: Pairing) -> None:
    def is_same_slot(other: Pairing) -> bool:
        return (other.target, other.source_name) == (requested.target, requested.source_name)

    try:
        with FileLock(path.with_name(f".{path.name}.lock"), timeout=LOCK_TIMEOUT_SECONDS):
            pairings = _read_pairings(path)
            existing = next(filter(is_same_slot, pairings), None)
            if existing is None or existing.source_identity != requested.source_identity:
                others = [pairing for pairing in pairings if pairing is not existing]
                write_model(path, _PairingsFile(pairings=[*others, requested]))
    except Timeout:
        raise OpsError(f"Another run has had {path} locked for {LOCK_TIMEOUT_SECONDS} s.") from None
    except OSError as error:
        raise OpsError(f"{path} cannot be written ({error.strerror}).") from None


def _get_paths() -> tuple[Path, Path]:
    return get_runs_root() / PAIRINGS_FILE_NAME, Unix("opslib").user_state_path / PAIRINGS_FILE_NAME


def _read_pairings(path: Path) -> list[Pairing]:
    if not path.exists():
        return []
    advice = "Restore it, or check the environment variables and delete it."
    return read_model(path, _PairingsFile, advice=advice).pairings
