"""Classifies the Cosmos SDK's errors, and translates them without quoting a response body."""

import re
from collections.abc import Mapping

from azure.core.exceptions import AzureError, ClientAuthenticationError, HttpResponseError

from opslib.demi.cosmos.transport import ConnectError, ResponseError
from opslib.errors import StoreError

_TRANSIENT_STATUSES = (408, 410, 429, 449)
_READ_SESSION_NOT_AVAILABLE = (404, "1002")


def get_status(error: BaseException) -> int | None:
    """Return the HTTP error status, or None if there was no parseable error response."""
    status = error.status_code if isinstance(error, HttpResponseError) else None
    return status if status and status >= 400 else None


def get_header(error: BaseException, name: str) -> str:
    """Return a header of the error response if it is a number or a UUID, and otherwise ""."""
    headers: Mapping[str, str] = getattr(error, "headers", None) or {}
    value = str(headers.get(name, ""))
    return value if re.fullmatch(r"[0-9a-fA-F.-]{1,36}", value) else ""


def is_transient(error: BaseException) -> bool:
    if isinstance(error, ClientAuthenticationError) or not isinstance(error, AzureError):
        return False
    status = get_status(error)
    if (status, get_header(error, "x-ms-substatus")) == _READ_SESSION_NOT_AVAILABLE:
        return True
    return not status or status in _TRANSIENT_STATUSES or status >= 500


def is_outcome_unknown(error: BaseException) -> bool:
    """Return whether the write that raised `error` may have been committed."""
    status = get_status(error)
    return status is None or status == 408 or status >= 500


def describe_error(error: BaseException) -> str:
    """Return the status, substatus and activity id, which Azure support asks for."""
    if (status := get_status(error)) is None:
        has_safe_message = isinstance(error, ConnectError | ResponseError)
        return str(error) if has_safe_message else type(error).__name__
    details = [f"HTTP {status}"]
    if substatus := get_header(error, "x-ms-substatus"):
        details.append(f"substatus {substatus}")
    if activity_id := get_header(error, "x-ms-activity-id"):
        details.append(f"activity id {activity_id}")
    return ", ".join(details)


def translate_error(error: Exception, identity: str, *, is_connected: bool) -> StoreError:
    """`is_connected` says that the endpoint has already responded as a Cosmos account."""
    status, details = get_status(error), describe_error(error)
    if status in (401, 403) or isinstance(error, ClientAuthenticationError):
        return StoreError(
            f"{identity} denied access ({details if status else 'no token'}). Check "
            "AZURE_CLIENT_ID and its data role, or COSMOS_KEY, and that this host is on the "
            "account's private network."
        )
    if status == 429:
        advice = "Lower OPSLIB_RU_PER_SECOND, or retry later."
    elif not is_connected and not get_header(error, "x-ms-activity-id"):
        advice = "Check COSMOS_ENDPOINT and the network."
    elif status is None:
        advice = "Check the network, then retry."
    elif is_transient(error):
        advice = "Retry when Cosmos is available."
    else:
        advice = "Retry, and give these details to Azure support if it recurs."
    return StoreError(f"A request to {identity} failed ({details}). {advice}")
