"""manifest.json: the SHA-256 digest of each file of a finished run.

A manifest is never rewritten, so its digest in an outside log stays valid. A file that is added
later, by `opslib runs attach`, is listed in a supplement: manifest.2.json, manifest.3.json and so
on. Each supplement also lists the manifests before it.
"""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from opslib.errors import OpsError, UsageError
from opslib.runs.directory import RunDirectory
from opslib.runs.files import read_model, write_model
from opslib.runs.listing import read_run_listing

_MANIFEST_PATTERN = re.compile(r"manifest(?:\.([0-9]+))?\.json")
# A repush checkpoint is updated by the run that resumes from it, so it is not part of the record.
# Neither is what Windows, macOS and Excel add to a directory that is copied or opened.
_UNTRACKED_PATTERN = re.compile(
    r"(?:.*[.-])?state(?:\.\w+)?\.json"
    r"|\..*|~\$.*|.*:Zone\.Identifier|(?i:thumbs\.db(?::.*)?|desktop\.ini)"
)


class Manifest(BaseModel):
    format: Literal[1] = 1
    run: str
    files: dict[str, str]
    """File name to SHA-256 digest, in hexadecimal."""


class FileChange(StrEnum):
    MODIFIED = "modified"
    MISSING = "missing"
    ADDED = "added"
    UNREADABLE = "unreadable"


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def list_manifests(directory: RunDirectory) -> list[Path]:
    """Return the manifest and its supplements, the oldest first."""
    paths = directory.path.glob("manifest*.json")
    matches = filter(None, (_MANIFEST_PATTERN.fullmatch(path.name) for path in paths))
    return [directory.path / match[0] for match in sorted(matches, key=lambda m: int(m[1] or 1))]


def get_manifest_digest(directory: RunDirectory) -> str | None:
    """Return the digest of manifest.json, or None if the run has none."""
    path = directory.manifest_file
    return compute_file_digest(path) if path.is_file() else None


def write_manifest(directory: RunDirectory) -> None:
    """Record the digest of every file in `directory`, and make its notebooks read-only."""
    _write_digests(directory, directory.manifest_file.name, _list_tracked_files(directory))


def write_supplement(directory: RunDirectory, *added_files: Path) -> None:
    """Record `added_files`, which were added after the manifest was written."""
    manifests = list_manifests(directory)
    _write_digests(directory, f"manifest.{len(manifests) + 1}.json", [*manifests, *added_files])


def find_changed_files(directory: RunDirectory) -> dict[str, FileChange]:
    """Compare the files of a run that has a manifest with their digests."""
    digests: dict[str, str] = {}
    for path in list_manifests(directory):
        try:
            digests = _read_manifest(path).files | digests
        except OpsError:
            return {path.name: FileChange.UNREADABLE}
    names = {path.name for path in _list_tracked_files(directory)} | set(digests)
    changes = {name: _compare_file(directory.path / name, digests) for name in sorted(names)}
    return {name: change for name, change in changes.items() if change}


def require_unaltered(directory: RunDirectory, *files: Path) -> None:
    """Raise UsageError if the run has a manifest and one of `files` does not match it.

    A file that is absent both from the directory and from the manifest matches.
    """
    digests: dict[str, str] = {}
    manifests = list_manifests(directory)
    for path in manifests:
        digests = _read_manifest(path).files | digests
    for path in files if manifests else ():
        if change := _compare_file(path, digests):
            raise UsageError(
                f"{path} does not match the run's manifest ({change}). "
                f'Restore it from a backup. See "opslib runs verify {directory.path.name}".'
            )


def _read_manifest(path: Path) -> Manifest:
    return read_model(path, Manifest, advice="It is corrupt, or a later opslib wrote it.")


def _write_digests(directory: RunDirectory, name: str, paths: list[Path]) -> None:
    digests = {path.name: compute_file_digest(path) for path in sorted(paths)}
    write_model(directory.path / name, Manifest(run=directory.path.name, files=digests))
    for path in (directory.path / name, *(path for path in paths if path.suffix == ".ipynb")):
        with suppress(PermissionError):  # an SMB mount does not support chmod
            path.chmod(path.stat().st_mode & ~0o222)


def _list_tracked_files(directory: RunDirectory) -> list[Path]:
    return [
        path
        for path in directory.path.iterdir()
        if path.is_file()
        and not _UNTRACKED_PATTERN.fullmatch(path.name)
        and not _MANIFEST_PATTERN.fullmatch(path.name)
    ]


def _compare_file(path: Path, digests: dict[str, str]) -> FileChange | None:
    expected_digest = digests.get(path.name)
    if not path.is_file():
        return FileChange.MISSING if expected_digest else None
    if expected_digest is None:
        return FileChange.ADDED
    try:
        return None if compute_file_digest(path) == expected_digest else FileChange.MODIFIED
    except OSError:
        return FileChange.UNREADABLE


class Integrity(StrEnum):
    VERIFIED = "verified"
    ALTERED = "altered"
    UNVERIFIED = "unverified"
    """The run never had a manifest: it has not ended, was killed, or opslib 0.1.0 wrote it."""
    MISSING = "missing"
    """Another run names it, but it is neither stored nor pruned."""


@dataclass(frozen=True)
class Verification:
    run: str
    integrity: Integrity
    manifest_digest: str | None = None
    changed_files: dict[str, FileChange] = field(default_factory=dict)


def verify_run(directory: RunDirectory, *, expected_digest: str | None = None) -> Verification:
    """Compare the run's files with its manifest, and the manifest with `expected_digest`."""
    name, manifest_name = directory.path.name, directory.manifest_file.name
    try:
        digest = get_manifest_digest(directory)
    except OSError:
        return Verification(name, Integrity.ALTERED, None, {manifest_name: FileChange.UNREADABLE})
    if digest is None:
        try:
            had_manifest = expected_digest or directory.read_result().has_manifest
        except OpsError:
            result_file = directory.result_file
            change = FileChange.UNREADABLE if result_file.is_file() else FileChange.MISSING
            return Verification(name, Integrity.ALTERED, None, {result_file.name: change})
        if had_manifest:
            return Verification(name, Integrity.ALTERED, None, {manifest_name: FileChange.MISSING})
        return Verification(name, Integrity.UNVERIFIED)
    changed_files = find_changed_files(directory)
    if expected_digest not in (None, digest):
        changed_files[manifest_name] = FileChange.MODIFIED
    integrity = Integrity.ALTERED if changed_files else Integrity.VERIFIED
    return Verification(name, integrity, digest, changed_files)


def verify_all_runs(root: Path) -> list[Verification]:
    """Verify every run under `root`, including the unreadable and the missing ones."""
    listing = read_run_listing(root)
    names = sorted([*(run.name for run in listing.runs), *listing.unreadable_names])
    return [
        *(verify_run(RunDirectory(root / name)) for name in names),
        *(Verification(name, Integrity.MISSING) for name in listing.missing_names),
    ]
