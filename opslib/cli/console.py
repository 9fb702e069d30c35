"""What a command prints. It survives a closed or full stream, and any locale."""

import io
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TextIO

from opslib.common.redaction import sanitize_text
from opslib.errors import OpsError
from opslib.runs.directory import RunDirectory
from opslib.runs.listing import FINISHED_STATUSES
from opslib.runs.manifest import get_manifest_digest
from opslib.runs.result import Result
lazy from opslib.report.text import format_explanation, format_undo_command

# The operators' remote shell shows 4 KB, log lines included.
_MAX_BYTES = 2600
_MAX_MESSAGE_BYTES = 1000


def prepare_streams() -> None:
    """Open each closed standard descriptor on /dev/null, and escape what cannot be encoded."""
    # Otherwise the next file that is opened would take the descriptor, and receive the output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name, number in (("stdout", 1), ("stderr", 2)):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, os.fdopen(number, "w", errors="replace", closefd=False))
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def write_stdout(text: str) -> bool:
    """Write and flush `text`. On failure, say so on stderr and return False."""
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        _discard_output(sys.stdout)
        if not isinstance(error, BrokenPipeError):  # as in "opslib runs | head"
            write_stderr(f"opslib: Cannot write to stdout: {error.strerror}.\n")
        return False
    finally:
        write_stderr("")
    return True


def write_stderr(text: str) -> None:
    try:
        sys.stderr.write(text)
        sys.stderr.flush()
    except OSError:
        _discard_output(sys.stderr)


def print_lines(*lines: str) -> int:
    """Print `lines` as plain text, and return the exit code: 1 if that failed, or else 0."""
    return 0 if write_stdout("".join(f"{sanitize_text(line)}\n" for line in lines)) else 1


def print_error(error: OpsError) -> None:
    write_stdout("")
    write_stderr(sanitize_text(f"opslib: {error}\n"))


def _discard_output(stream: TextIO) -> None:
    """Redirect `stream` to /dev/null. Python exits 120 if its last flush fails."""
    with suppress(OSError, ValueError):
        descriptor = os.open(os.devnull, os.O_WRONLY)
        os.dup2(descriptor, stream.fileno())
        os.close(descriptor)


def format_summary(directory: RunDirectory, result: Result | None = None) -> str:
    """Return the message, the causes, the next steps, the counters, the digest and the path.

    An entry that does not fit is omitted entirely: half a command or alert line would mislead.
    """
    result = result or directory.read_result()
    message = result.verdict.encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    next_steps = [
        f"{'Or' if step.is_alternative else 'Next'}: {step.what}"
        + (f"\n  {step.command}" if step.command else "")
        for step in result.next_steps
    ]
    # The alert line is the first summary line. The next commands take precedence over the rest.
    capacity = _MAX_BYTES - _count_bytes([message, *result.summary[:1]])
    causes = _limit_entries(format_explanation(result), capacity // 3)
    capacity -= _count_bytes(causes)
    next_steps = _limit_entries(next_steps, capacity)
    summary_lines = _limit_entries(result.summary[1:], capacity - _count_bytes(next_steps))
    digest = get_manifest_digest(directory)
    footer = [f"Manifest SHA-256: {digest}"] if digest else []
    if result.status in FINISHED_STATUSES and directory.journal_file.exists():
        footer.insert(0, f"If this run was a mistake: {format_undo_command(result)}")
    lines = [message, *causes, *next_steps, *result.summary[:1], *summary_lines, *footer]
    return sanitize_text("\n".join([*lines, str(directory.path)]))


def _count_bytes(entries: Iterable[str]) -> int:
    return sum(len(entry.encode(errors="replace")) + 1 for entry in entries)


def _limit_entries(entries: list[str], capacity: int) -> list[str]:
    for index, entry in enumerate(entries):
        capacity -= _count_bytes([entry])
        if capacity < 0:
            return [*entries[:index], f"... and {len(entries) - index} more in report.html"]
    return entries
