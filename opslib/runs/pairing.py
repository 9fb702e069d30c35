"""pairings.json: the Eagle that each mirror and each gateway belongs to.

A target (a mirror or a gateway) has at most one source identity per source name.
"""

from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict

from opslib.errors import OpsError, UsageError
from opslib.runs.directory import get_runs_root
from opslib.runs.files import read_model, write_model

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
    pairings = (p for p in _read_pairings() if (p.target, p.source_name) == (target, source_name))
    return next(pairings, None)


def check_pairing(requested: Pairing, *, live: bool = False, force: bool = False) -> str:
    """Return a warning if the target is paired with another source, or else "".

    A live run gets a UsageError instead, unless `force` is set.
    """
    existing = find_pairing(requested.target, requested.source_name)
    if existing is None or existing.source_identity == requested.source_identity:
        return ""
    conflict = (
        f"{existing.target} is paired with {existing.source_identity} (run {existing.run}), "
        f"but this run reads {requested.source_identity}."
    )
    if live and not force:
        raise UsageError(
            f"{conflict} Nothing was written. Check the environment variables. If the source has "
            "moved, repeat the live run with --force."
        )
    return "" if live else conflict


def save_pairing(requested: Pairing, *, force: bool = False) -> None:
    """Pair the target if it has no pairing, or if it has another source and `force` is set."""
    path = _get_pairings_path()
    try:
        with FileLock(path.with_name(f".{path.name}.lock"), timeout=LOCK_TIMEOUT_SECONDS):
            existing = find_pairing(requested.target, requested.source_name)
            if existing is None or (force and check_pairing(requested)):
                others = [pairing for pairing in _read_pairings() if pairing != existing]
                write_model(path, _PairingsFile(pairings=[*others, requested]))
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
