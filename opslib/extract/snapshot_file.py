"""The snapshot format: Zstandard-compressed JSON lines.

The first line is the header. Each further line is a batch, `{side, kind, items}`. The last line,
`{itemCount}`, proves that the file is complete.
"""

import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from compression import zstd
from contextlib import contextmanager
from enum import StrEnum
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

from opslib.common.json import decode_json, encode_json
from opslib.common.limits import MEGABYTE
from opslib.errors import LimitError, OpsError, UsageError
from opslib.model.kinds import KINDS, Kind

FORMAT_NAME, FORMAT_VERSION = "opslib-snapshot", 1
ITEMS_PER_LINE = 100
MAX_LINE_BYTES = 256 * MEGABYTE
"""Above `ITEMS_PER_LINE` rows of Cosmos DB's maximum size, 2 MB."""

_MAX_HEADER_BYTES = MEGABYTE
_COMPRESSION_OPTIONS: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}


class Side(StrEnum):
    EAGLE = "eagle"
    DEMI = "demi"


class SnapshotBatch(NamedTuple):
    side: Side
    kind: Kind
    items: list[dict[str, Any]]
    """Eagle's records or DEMI's rows."""


def write_snapshot(
    path: Path, metadata: dict[str, object], batches: Iterable[SnapshotBatch]
) -> Counter[tuple[Side, Kind]]:
    """Write `batches` to the new file `path` atomically, with mode 0600. Return the item counts."""
    if os.path.lexists(path):
        raise UsageError(f"{path} already exists. A snapshot never replaces a file.")
    counts: Counter[tuple[Side, Kind]] = Counter()
    try:
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".snapshot-") as temporary_file:
            with zstd.open(temporary_file.file, "wb", options=_COMPRESSION_OPTIONS) as stream:
                header = {"format": FORMAT_NAME, "version": FORMAT_VERSION, **metadata}
                stream.write(encode_json(header) + b"\n")
                for side, kind, items in batches:
                    counts[side, kind] += len(items)
                    for line_items in batched(items, ITEMS_PER_LINE, strict=False):
                        line = {"side": side.value, "kind": kind.name, "items": line_items}
                        stream.write(encode_json(line) + b"\n")
                stream.write(encode_json({"itemCount": counts.total()}) + b"\n")
            temporary_file.flush()
            os.fsync(temporary_file.fileno())
            Path(temporary_file.name).rename(path)
    except OSError as error:
        is_bad_path = isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError)
        message = f"Cannot write the snapshot {path}: {error.strerror}."
        raise (UsageError if is_bad_path else OpsError)(message) from None
    return counts


def read_snapshot(path: Path) -> Iterator[SnapshotBatch]:
    """Yield the batches in `path`. Raises UsageError before the end if it is corrupt."""
    with _open_snapshot(path) as stream:
        _read_header(path, stream)
        item_count = 0
        while "itemCount" not in (line := _read_line(path, stream)):
            batch = _parse_batch(line)
            item_count += len(batch.items)
            yield batch
        if line["itemCount"] != item_count or stream.read(1):  # the read verifies the checksum
            raise ValueError("the item count differs")


def read_snapshot_scope(path: Path) -> str | None:
    """Return the key of the one project that the snapshot has, or None if it has everything."""
    with _open_snapshot(path) as stream:
        return _read_header(path, stream).get("project")


@contextmanager
def _open_snapshot(path: Path) -> Iterator[zstd.ZstdFile]:
    try:
        with zstd.open(path, "rb") as stream:
            yield stream
    except EOFError, zstd.ZstdError, ValueError, LookupError, TypeError, LimitError:
        raise UsageError(
            f"{path} is truncated or corrupt. Copy it again, or take a new snapshot."
        ) from None
    except OSError as error:
        raise UsageError(f"Cannot read the snapshot {path}: {error.strerror}.") from None


def _read_header(path: Path, stream: zstd.ZstdFile) -> dict[str, Any]:
    try:
        header = decode_json(stream.readline(_MAX_HEADER_BYTES))
    except zstd.ZstdError, ValueError:
        header = None
    if not isinstance(header, dict) or header.get("format") != FORMAT_NAME:
        raise UsageError(f'{path} is not a snapshot, or is corrupt. "opslib snapshot" writes one.')
    if header.get("version") != FORMAT_VERSION:
        raise UsageError(
            f"{path} has snapshot format {header.get('version')}, and this opslib reads format "
            f"{FORMAT_VERSION}. Upgrade opslib."
        )
    return header


def _read_line(path: Path, stream: zstd.ZstdFile) -> Any:
    line = stream.readline(MAX_LINE_BYTES + 1)
    if len(line) > MAX_LINE_BYTES:
        raise UsageError(f"{path} has a line above the limit of {MAX_LINE_BYTES // MEGABYTE} MB.")
    return decode_json(line)


def _parse_batch(line: Any) -> SnapshotBatch:
    batch = SnapshotBatch(Side(line["side"]), KINDS[line["kind"]], line["items"])
    id_field = "_id" if batch.side is Side.EAGLE else "id"
    if not all(isinstance(item[id_field], str) for item in batch.items):
        raise ValueError(f"an item's {id_field} is not text")
    return batch
