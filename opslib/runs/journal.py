"""The journal: the rows that a live run is about to overwrite, saved before each write.

It is JSON Lines: a header, then one entry per change. It contains whole rows, so only its owner
may read it.
"""

import hashlib
import json
import os
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypedDict, cast

from pydantic import BaseModel, TypeAdapter, ValidationError

from opslib.errors import OpsError
from opslib.model.kinds import KINDS
from opslib.model.rows import MOVE_MARKER_FIELDS, SYSTEM_FIELDS
from opslib.model.values import Row

_UNHASHED_FIELDS = frozenset((*MOVE_MARKER_FIELDS, *SYSTEM_FIELDS))
# The fingerprint is defined over ASCII JSON, which also preserves a lone surrogate.
_encode_json = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


class JournalHeader(BaseModel):
    format: Literal[1] = 1
    run: str
    mirror: str


class JournalEntry(TypedDict):
    """A change that the run was about to write. It may have committed in part, or not at all."""

    kind: str
    key: str
    before: list[Row]
    """Every copy that was stored. Empty for a row that the run created."""
    after: list[str]
    """The fingerprint of each row that the change stores."""


_ENTRY_VALUES = TypeAdapter(tuple[str, str, list[Row], list[str]])


def compute_fingerprint(row: Row) -> str:
    """Return a hash of `row`, without Cosmos's system fields and the move markers."""
    content = {field: value for field, value in row.items() if field not in _UNHASHED_FIELDS}
    return hashlib.sha256(_encode_json(content).encode()).hexdigest()[:32]


class Journal:
    """The first entry creates the file, so a run that wrote nothing has none."""

    def __init__(self, path: Path, header: JournalHeader) -> None:
        self._path = path
        self._header = header

    def append(self, entries: Iterable[JournalEntry]) -> None:
        """Append `entries`, and return after fsync."""
        is_new = not self._path.exists()
        lines: list[Any] = [self._header.model_dump(), *entries] if is_new else [*entries]
        with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.writelines(f"{_encode_json(line)}\n".encode() for line in lines)
            file.flush()
            os.fsync(file.fileno())
        if is_new:
            directory_descriptor = os.open(self._path.parent, os.O_RDONLY)
            try:
                os.fsync(directory_descriptor)
            finally:
                os.close(directory_descriptor)


def read_header(path: Path) -> JournalHeader | None:
    """Return the header, or None if the run stopped before its first write."""
    first_line = next(_iterate_lines(path), None)
    try:
        return None if first_line is None else JournalHeader.model_validate_json(first_line[1])
    except ValidationError:
        raise OpsError(f"{path} is corrupt, or a later opslib wrote it.") from None


def find_journaled_records(path: Path, keys: Collection[str]) -> list[tuple[str, str]]:
    """Return the kind's name and the key of each record with one of `keys` that has an entry."""
    entries = (entry for _, entry in read_entries(path)) if keys else ()
    return list(dict.fromkeys((e["kind"], e["key"]) for e in entries if e["key"] in keys))


def read_entries(path: Path) -> Iterator[tuple[int, JournalEntry]]:
    """Yield each validated entry, with its byte offset for `read_entry_at`."""
    for line_number, (offset, line) in enumerate(islice(_iterate_lines(path), 1, None), 2):
        try:
            entry = json.loads(line)
            kind, _, before, _ = _ENTRY_VALUES.validate_python(
                [entry[name] for name in JournalEntry.__annotations__]
            )
            is_valid = kind in KINDS and all(isinstance(row.get("id"), str) for row in before)
        except ValueError, LookupError, TypeError, RecursionError:
            is_valid = False
        if not is_valid:
            raise OpsError(f"{path} is corrupt at line {line_number}.")
        yield offset, entry


def read_entry_at(file: BinaryIO, offset: int) -> JournalEntry:
    file.seek(offset)
    return cast(JournalEntry, json.loads(file.readline()))


def count_entries(path: Path) -> int:
    return sum(1 for _ in islice(_iterate_lines(path), 1, None))


def has_partial_line(path: Path) -> bool:
    """Return whether the file ends without a newline."""
    if not path.exists() or not path.stat().st_size:
        return False
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() != b"\n"


def _iterate_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    if not path.exists():
        return
    offset = 0
    with path.open("rb") as file:
        for line in file:
            if not line.endswith(b"\n"):
                return  # a kill or a full disk interrupted the append, so no write was sent
            yield offset, line
            offset += len(line)
