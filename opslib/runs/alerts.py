"""Posts to OPSLIB_ALERT_WEBHOOK about a run that found drift or failed.

A message holds no record names and no error text: chat tools would parse mentions and links in
them. No function here raises; a failed post costs one log line.
"""

import html
import logging
import socket
from typing import Any, Literal
from urllib.parse import urlsplit

import humanize
lazy import httpx

from opslib.errors import OpsError
from opslib.runs.result import Result
from opslib.settings import AlertFormatSettings, AlertSettings, MirrorSettings
lazy from opslib.common.http import create_http_client

log = logging.getLogger(__name__)

type AlertFormat = Literal["text", "teams"]

TIMEOUT_SECONDS = 5
_TEAMS_DOMAINS = (".logic.azure.com", ".api.powerplatform.com")


def format_startup_alert(job: str, exit_code: int) -> str:
    """Return the message for a job that failed before it had a run directory."""
    sentences = [f"opslib {job} on {socket.gethostname()} failed to start (exit {exit_code})."]
    return " ".join([*sentences, *_format_targets({})])


def format_alert(result: Result) -> str:
    """Return the message for `result`. A leak comes first."""
    sentences = []
    if result.has_leak:
        count = humanize.intcomma(result.leaks) if result.leaks else "some"
        noun = "record" if result.leaks == 1 else "records"
        sentences.append(f"LEAK: the public can read {count} {noun} that it should not.")
    outcome = {"attention": "needs attention", "interrupted": "was interrupted"}.get(
        result.status, result.status
    )
    drift = f", drift={result.drift}" if result.drift else ""
    sentences.append(
        f"opslib {result.job} on {result.host} {outcome}{drift} (exit {result.exit_code})."
    )
    return " ".join([*sentences, *_format_targets(result.environment), f"Run: {result.run}."])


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
        # The response body is never read, so an endless one cannot block the run.
        with (
            create_http_client(url, timeout_seconds=TIMEOUT_SECONDS) as client,
            client.stream("POST", url, json=body) as response,
        ):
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
