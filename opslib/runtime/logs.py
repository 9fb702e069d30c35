"""Log lines, on stderr and without secrets."""

import logging
import sys
from contextlib import suppress

from opslib.common.redaction import sanitize_text
from opslib.runtime.ipython import get_launcher_stderr, is_in_kernel

# With no handler, Python prints these libraries' warnings, which can quote a request.
_LIBRARIES = ("azure", "msal", "papermill")


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each line, because a kernel replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        line = sanitize_text(record.getMessage()).replace("\n", " ")
        # Jupyter displays stderr in red, as it does an error.
        is_progress = record.levelno < logging.WARNING and is_in_kernel()
        streams = (sys.stdout if is_progress else sys.stderr, get_launcher_stderr())
        for stream in filter(None, streams):
            with suppress(OSError, ValueError):  # a full or closed stream must not fail the run
                erase_progress = "\r\x1b[K" if stream.isatty() else ""
                stream.write(f"{erase_progress}{line}\n")
                stream.flush()


def configure_logging() -> None:
    """Send opslib's log to stderr, unless the program has set up logging of its own."""
    logger = logging.getLogger("opslib")
    if not logger.hasHandlers():
        logger.addHandler(_StderrHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False
        for library in _LIBRARIES:
            logging.getLogger(library).addHandler(logging.NullHandler())
