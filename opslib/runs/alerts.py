"""Posts to OPSLIB_ALERT_WEBHOOK about a run that found drift or failed.

A message holds no record names and no error text: chat tools would parse mentions and links in
them. No function here raises; a failed post costs one log line.
"""

import html
import logging
import socket
import time
from datetime import UTC, datetime
from typing import Any, Literal
from urllib.parse import urlsplit

lazy import httpx

from opslib.errors import OpsError
from opslib.model.ids import is_record_id
from opslib.runs.result import FindingChanges, Result
from opslib.settings import AlertFormatSettings, AlertSettings, MirrorSettings
lazy from opslib.common.http import create_http_client
lazy from opslib.common.rate_limit import compute_retry_delay

log = logging.getLogger(__name__)

type AlertFormat = Literal["text", "teams"]

TIMEOUT_SECONDS = 5
MAX_ATTEMPTS = 3
MAX_RETRY_DELAY_SECONDS = 60
_TEAMS_DOMAINS = (".logic.azure.com", ".api.powerplatform.com")


def format_startup_alert(job: str, exit_code: int) -> str:
    """Return the message for a job that failed before it had a run directory."""
    sentences = [f"opslib {job} on {socket.gethostname()} failed to start (exit {exit_code})."]
    return " ".join([*sentences, *_format_targets({})])


def format_alert(result: Result) -> str:
    """Return the message for `result`. Leaks come first, and the new ones before the others."""
    changes, sentences = result.changes, []
    if changes and changes.new_leaks:
        new_leaks = _format_records(changes.new_leaks)
        sentences.append(
            f"NEW LEAK in {new_leaks}{_format_ids(changes.new_leak_ids, changes.new_leaks)}."
        )
    if result.has_leak:
        ids = "" if sentences else _format_ids(result.leak_ids, result.leaks or 0)
        records = _format_records(result.leaks) if result.leaks else "some records"
        is_old = changes and not changes.new_leaks
        prefix = "LEAK, still open" if is_old else "LEAK"
        sentences.append(f"{prefix}: the public can read {records} that it should not{ids}.")
    if result.possible_redactions:
        records = _format_records(result.possible_redactions)
        sentences.append(f"Possible redaction: the public can read removed text in {records}.")
    outcome = {"attention": "needs attention", "interrupted": "was interrupted"}.get(
        result.status, result.status
    )
    drift = f", drift={result.drift}" if result.drift else ""
    sentences.append(
        f"opslib {result.job} on {result.host} {outcome}{drift} (exit {result.exit_code})."
    )
    sentences += [format_finding_changes(changes)] if changes else []
    return " ".join([*sentences, *_format_targets(result.environment), f"Run: {result.run}."])


def format_finding_changes(changes: FindingChanges) -> str:
    return (
        f"Records with findings: {changes.new:,} new, {changes.open:,} still open, "
        f"{changes.resolved:,} resolved."
    )


def _format_records(record_count: int) -> str:
    return f"{record_count:,} record{'' if record_count == 1 else 's'}"


def _format_ids(record_ids: list[str], total_count: int) -> str:
    """A row's id can be any text, which a chat tool could parse, so only known forms are listed."""
    listed_ids = list(filter(is_record_id, record_ids))
    others = f" and {total_count - len(listed_ids):,} more" * (total_count > len(listed_ids))
    return f": {', '.join(listed_ids)}{others}" if listed_ids else ""


def select_alert_format(url: str, configured: AlertFormat | None) -> AlertFormat:
    """Return `configured` if it is set, or else the format that the host of `url` accepts."""
    host = (urlsplit(url).hostname or "").rstrip(".")
    return configured or ("teams" if host.endswith(_TEAMS_DOMAINS) else "text")


def build_request_body(text: str, alert_format: AlertFormat) -> dict[str, Any]:
    """Return the JSON body that shows `text` without interpreting markup in it."""
    if alert_format == "text":
        return {"text": html.escape(text, quote=False)}
    card = {
        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
        "type": "AdaptiveCard",
        "version": "1.2",
        "fallbackText": text,
        # A TextRun is literal; a TextBlock would be rendered as Markdown.
        "body": [{"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text}]}],
    }
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}


def post_message(text: str) -> None:
    """Post `text` to the webhook, if one is set."""
    try:
        webhook = AlertSettings.load().opslib_alert_webhook
        if webhook is None or not (url := webhook.get_secret_value().strip()):
            return
        body = build_request_body(text, select_alert_format(url, _get_configured_format()))
        with create_http_client(url, timeout_seconds=TIMEOUT_SECONDS) as client:
            for retry_count in range(MAX_ATTEMPTS):
                # The response body is never read, so an endless one cannot block the run.
                with client.stream("POST", url, json=body) as response:
                    is_throttled = response.status_code == httpx.codes.TOO_MANY_REQUESTS
                if not is_throttled or retry_count + 1 == MAX_ATTEMPTS:
                    break
                now = datetime.now(UTC)
                delay = compute_retry_delay(response.headers, retry_count=retry_count, now=now)
                time.sleep(min(delay, MAX_RETRY_DELAY_SECONDS))
        if not response.is_success:
            log.warning("[alert] the webhook returned HTTP %d", response.status_code)
    except OpsError as error:
        log.warning("[alert] the webhook was not called: %s", error)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, OSError) as error:
        # The exception's message can include the URL, which is a secret.
        log.warning("[alert] the webhook was not reached: %s", type(error).__name__)


def _get_configured_format() -> AlertFormat | None:
    """Return OPSLIB_ALERT_FORMAT. An invalid value must not suppress the alert."""
    try:
        return AlertFormatSettings.load().opslib_alert_format
    except OpsError as error:
        log.warning("[alert] %s", error)
        return None


def _format_targets(environment: dict[str, str]) -> list[str]:
    """Name the mirror and the gateway. A run that failed early has recorded neither."""
    targets = {name: environment[name] for name in ("mirror", "gateway") if name in environment}
    if not targets:
        try:
            targets["mirror"] = MirrorSettings.load().identity
        except OpsError:
            return []
    return [f"{name.capitalize()}: {identity}." for name, identity in targets.items()]
