import logging
import os
import pty
import subprocess
from datetime import UTC, datetime

import pytest

from opslib import OpsError
from opslib.report.record import send_alert
from opslib.runs.alerts import format_alert, format_startup_alert, select_alert_format
from opslib.runs.result import Result
from tests.support.fake_webhook import TOKEN, serve_webhook
from tests.support.processes import OPSLIB
from tests.support.stub_job import StubJob

MIRROR = "http://127.0.0.1:1/demi"


@pytest.fixture
def posts(monkeypatch):
    with serve_webhook() as (url, posts):
        monkeypatch.setenv("OPSLIB_ALERT_WEBHOOK", url)
        yield posts


@pytest.fixture
def log_lines():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("opslib").addHandler(handler)
    yield lines
    logging.getLogger("opslib").removeHandler(handler)


def build_result(**fields):
    defaults = {"job": "reconcile", "run": "nightly", "status": "attention", "exit_code": 3}
    process = {"operator": "ops", "host": "ops-1", "pid": 1, "opslib_version": "0"}
    return Result(
        **defaults | process | {"environment": {"mirror": MIRROR}} | fields,
        started_at=datetime(2026, 1, 1, tzinfo=UTC),
    )


def test_job_with_clean_result_posts_nothing(posts):
    StubJob.run()
    assert posts == []


def test_job_with_drift_posts_once_with_run_name(posts):
    run = StubJob.run(act="drift")

    (text,) = posts
    assert "needs attention, drift=1 (exit 3)" in text
    assert run.folder.path.name in text


def test_job_with_failure_posts_once_without_error_text(posts):
    with pytest.raises(OpsError) as raised:
        StubJob.run(act="refuse")

    (text,) = posts
    assert "failed (exit 1)" in text
    assert str(raised.value) not in text


@pytest.mark.parametrize(
    ("leaks", "prefix"),
    [
        (0, ""),
        (1, "LEAK: the public can read 1 record that it should not. "),
        (1200, "LEAK: the public can read 1,200 records that it should not. "),
    ],
)
def test_format_alert_puts_leak_first_and_names_mirror(leaks, prefix):
    assert format_alert(build_result(drift=1200, leaks=leaks)) == (
        f"{prefix}opslib reconcile on ops-1 needs attention, drift=1200 (exit 3). "
        f"Mirror: {MIRROR}. Run: nightly."
    )


def test_startup_alert_names_configured_mirror(posts, monkeypatch):
    monkeypatch.setenv("COSMOS_ENDPOINT", "http://127.0.0.1:1")
    send_alert(format_startup_alert("reconcile", 2))
    assert posts[0].endswith(f"failed to start (exit 2). Mirror: {MIRROR}.")


@pytest.mark.parametrize(
    ("url", "configured", "expected"),
    [
        ("https://prod-1.canadacentral.logic.azure.com:443/workflows/a?sig=b", None, "teams"),
        ("https://A.ENVIRONMENT.API.POWERPLATFORM.COM./hook", None, "teams"),
        ("https://chat.example/logic.azure.com", None, "text"),
        ("https://a.logic.azure.com.example/hook", None, "text"),
        ("https://a.logic.azure.com/hook", "text", "text"),
        ("https://chat.example/hook", "teams", "teams"),
    ],
)
def test_select_alert_format_prefers_setting_over_host(url, configured, expected):
    assert select_alert_format(url, configured) == expected


def test_send_alert_with_teams_format_posts_adaptive_card(posts, monkeypatch):
    monkeypatch.setenv("OPSLIB_ALERT_FORMAT", "Teams")

    send_alert(format_alert(build_result()))

    (body,) = posts
    (attachment,) = body["attachments"]
    assert body["type"] == "message"
    assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    assert attachment["content"]["type"] == "AdaptiveCard"
    assert attachment["content"]["body"][0]["inlines"][0]["text"].endswith("Run: nightly.")


def test_send_alert_with_invalid_format_posts_text(posts, monkeypatch, log_lines):
    monkeypatch.setenv("OPSLIB_ALERT_FORMAT", "slack")

    send_alert(format_alert(build_result(host="<!channel>")))

    assert "&lt;!channel&gt;" in posts[0]
    assert "OPSLIB_ALERT_FORMAT" in log_lines[0]


@pytest.mark.parametrize(("is_terminal", "post_count"), [(True, 0), (False, 1)])
def test_failed_command_posts_only_without_terminal(is_terminal, post_count, posts):
    controller, terminal = pty.openpty()
    with os.fdopen(controller, "rb"), os.fdopen(terminal, "wb"):
        process = subprocess.run(
            [*OPSLIB, "reconcile"],
            stdout=subprocess.DEVNULL,
            stderr=terminal if is_terminal else subprocess.DEVNULL,
            check=False,
        )
    assert (process.returncode, len(posts)) == (2, post_count)


@pytest.mark.parametrize("fault", ["http_500", "connection_refused", "invalid_url"])
def test_job_with_broken_webhook_logs_one_line_and_keeps_result(fault, monkeypatch, log_lines):
    with serve_webhook() as (closed_url, _):
        pass
    with serve_webhook("500 Internal Server Error") as (failing_url, _):
        urls = {"http_500": failing_url, "connection_refused": closed_url}
        monkeypatch.setenv("OPSLIB_ALERT_WEBHOOK", urls.get(fault, f"hooks {TOKEN}"))
        run = StubJob.run(act="drift")

    assert run.folder.read_result().exit_code == 3
    (line,) = [line for line in log_lines if line.startswith("[alert] the webhook")]
    assert TOKEN not in line
