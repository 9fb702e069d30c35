"""The size limits on input. Each is far above production's sizes: see docs/reference/limits.md."""

from pathlib import Path

from opslib.errors import LimitError, UsageError

MEGABYTE = 1_000_000

MAX_RESPONSE_BYTES = 64 * MEGABYTE
"""Of one HTTP response body, after decompression."""
MAX_JSON_DEPTH = 200
"""Of nested arrays and objects in one response. MongoDB and Cosmos DB store fewer levels."""
MAX_RECORD_COUNT = 10_000_000
"""Of one kind in Eagle, or of one container in the mirror."""
MAX_STALLED_PAGES = 8
"""Consecutive pages without a new record, after which a pagination pass is abandoned."""
MAX_REQUESTS_PER_QUERY = 2000
"""Continuations of one Cosmos lookup by id, or consecutive empty pages of one scan."""
MAX_INPUT_FILE_BYTES = 200 * MEGABYTE
"""Of a file that is read into memory whole."""
MAX_CSV_BYTES = 1000 * MEGABYTE
"""Of a run's findings.csv or diffs.csv: about four million findings."""
MAX_IDS_FILE_BYTES = 100 * MEGABYTE
MAX_IDS_FILE_LINES = 2_000_000
MAX_LINE_BYTES = 10 * MEGABYTE
"""Of one line of an ids file."""


def check_record_count(record_count: int, description: str) -> None:
    """Raise LimitError if `record_count` exceeds MAX_RECORD_COUNT."""
    if record_count > MAX_RECORD_COUNT:
        raise LimitError(
            f"The server reports {record_count:,} {description}; the limit is "
            f"{MAX_RECORD_COUNT:,}. Check that the settings name the right server."
        )


def read_input_file(path: Path, *, max_bytes: int = MAX_INPUT_FILE_BYTES) -> bytes:
    """Return the content of `path`, which may be a pipe.

    Raises UsageError if it exceeds `max_bytes`, and OSError if it cannot be read.
    """
    content = bytearray()
    with path.open("rb") as file:
        while chunk := file.read(MEGABYTE):
            content += chunk
            if len(content) > max_bytes:
                raise UsageError(
                    f"{path} exceeds the limit of {max_bytes / MEGABYTE:g} MB. "
                    "Check that it is the right file."
                )
    return bytes(content)
