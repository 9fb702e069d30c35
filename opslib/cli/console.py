"""Output that survives a closed or full stream, and any locale."""

import io
import os
import sys
from contextlib import suppress
from typing import TextIO

from opslib.errors import OpsError
from opslib.redaction import sanitize_text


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
