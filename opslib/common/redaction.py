"""Makes errors and text safe to save and to display."""

import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from urllib.parse import quote, unquote

from opslib.errors import OpsError
from opslib.settings import strip_quotes

REDACTED = "***"
MIN_SECRET_LENGTH = 6
"""A shorter value would match ordinary words and ids."""

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_ERROR_HANDLER_FILE = _PACKAGE_DIRECTORY / "jobs" / "base.py"
_MAX_FRAMES = 3

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_USERINFO = re.compile(r"(?<=://)[^/\s]*@")
_SECRET_VARIABLES = ("COSMOS_KEY", "DEMI_APIM_KEY", "MONGODB_PASSWORD", "OPSLIB_ALERT_WEBHOOK")
_URL_VARIABLES = ("EAGLE_API_BASE", "COSMOS_ENDPOINT", "DEMI_API_BASE", "MONGODB_URI")

_cached_secrets: ContextVar[list[str] | None] = ContextVar("cached_secrets", default=None)


def sanitize_exception(error: Exception) -> OpsError:
    """Return an OpsError without secrets. Any other error keeps only its type and location.

    A library's message can quote a row or a request, and no filter could detect a comment in it.
    """
    if isinstance(error, OpsError):
        error.args = (redact_secrets(str(error)),)
        return error
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        location = f"({error.filename})" if error.filename else _format_location(error)
        message = f"{os.strerror(error.errno)} {location}. Fix that, then run the job again."
        return OpsError(redact_secrets(message))
    if isinstance(error, ImportError):
        return OpsError(f"{redact_secrets(str(error)).rstrip('.')}. Install opslib again.")
    return OpsError(
        f"Unexpected {type(error).__name__} {_format_location(error)}. Its message is withheld, "
        "because it could quote a row. It is safe to run the job again; if this repeats, report "
        "it as a bug in opslib."
    )


def sanitize_text(text: str) -> str:
    """Return `text` without secrets, control characters and lone surrogates."""
    return replace_control_characters(redact_secrets(text))


def replace_control_characters(text: str) -> str:
    """Return `text` with a space for each lone surrogate, and each control but tab and newline."""
    return text if text.isprintable() else _CONTROL_CHARACTERS.sub(" ", text)


def redact_secrets(text: str) -> str:
    """Return `text` without URL credentials, and without any secret from the environment."""
    text = _USERINFO.sub("", text) if "@" in text else text
    secrets = _cached_secrets.get()
    for secret in _list_secrets() if secrets is None else secrets:
        text = text.replace(secret, REDACTED)
    return text


@contextmanager
def cache_secrets() -> Iterator[None]:
    """Read the environment once, for code that redacts thousands of strings."""
    with _cached_secrets.set(_list_secrets()):
        yield


def _list_secrets() -> list[str]:
    """Return each secret in the environment, plain and URL-encoded, the longest first."""
    secrets = [strip_quotes(name, os.environ.get(name, "")) for name in _SECRET_VARIABLES]
    for name in _URL_VARIABLES:
        userinfo = os.environ.get(name, "").partition("://")[2].rpartition("@")[0]
        password = userinfo.partition(":")[2]
        secrets += [password, unquote(password)]
    secrets = [secret for secret in secrets if len(secret) >= MIN_SECRET_LENGTH]
    secrets += [quote(secret, safe="", errors="replace") for secret in secrets]
    return sorted(set(secrets), key=len, reverse=True)


def _format_location(error: Exception) -> str:
    """Return the line that raised `error`, and the last lines of opslib that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    package_frames = [
        frame
        for frame in frames[:-1]
        if Path(frame.filename).is_relative_to(_PACKAGE_DIRECTORY)
        and Path(frame.filename) != _ERROR_HANDLER_FILE
    ]
    locations = (
        f"{frame.name} ({'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno})"
        for frame in [*frames[-1:], *reversed(package_frames)][:_MAX_FRAMES]
    )
    return "in " + ", from ".join(locations)
