"""The exit code, console, result.json, notebook, report, index and alert tell the same outcome.

Each case is a repair through the Cosmos SDK. Eagle has withdrawn three comments of one period,
so their rows are hidden in one transactional batch.
"""

import html
import json
import os
import re
import signal
from collections.abc import Callable
from typing import NamedTuple

import pytest

from opslib.cli import main
from tests.support.clock import FakeClock
from tests.support.environment import PRIVATE
from tests.support.run_output import RunOutput, run_command
from tests.support.servers import faults
from tests.support.servers.faults import ALWAYS, is_batch, run_fault_proxy
from tests.support.small_corpus import create_small_environment
from tests.support.write_faults import use_default_signal_handlers

pytestmark = pytest.mark.full_report

LIVE_HIDE = ("--live", "--hide-unpublished")


class Case(NamedTuple):
    flags: tuple[str, ...]
    status: str
    exit_code: int
    label: str
    """In the notebook, the report and the index."""
    alert_text: str | None
    leak_count: int
    add_faults: Callable | None = None


def throttle_twice(proxy, comment_ids):
    proxy.add_fault(faults.COSMOS["429"], when=is_batch)
    proxy.add_fault(faults.fail_batch_operation(429, index=1), when=is_batch)


def fail_one_row(status_code):
    """Return `add_faults` for a row that fails every batch which contains it."""

    def add_faults(proxy, comment_ids):
        def fail_operation(request, forward):
            index = [operation["id"] for operation in request.json()].index(comment_ids[1])
            return faults.fail_batch_operation(status_code, index=index)(request, forward)

        proxy.add_fault(
            fail_operation,
            when=lambda request: is_batch(request) and comment_ids[1].encode() in request.body,
            times=ALWAYS,
        )

    return add_faults


def fail_second_half(proxy, comment_ids):
    """A timeout splits the batch. Its first half commits, and then the role is revoked."""
    proxy.add_fault(faults.return_status(408), when=is_batch)
    proxy.add_fault(faults.return_status(403), when=is_batch, times=ALWAYS, after=1)


def terminate_while_throttled(proxy, comment_ids):
    def send_sigterm(request, forward):
        os.kill(os.getpid(), signal.SIGTERM)
        return faults.Response(429, b"{}", {"x-ms-retry-after-ms": "20000"})

    proxy.add_fault(send_sigterm, when=is_batch)


ATTENTION = ("attention", 3, "Needs attention", "needs attention")
CASES = {
    "dry run": Case(("--hide-unpublished",), "clean", 0, "Dry run", None, 3),
    "throttled twice": Case(LIVE_HIDE, "clean", 0, "Clean", None, 0, throttle_twice),
    "leaks left": Case(("--live",), *ATTENTION, 3),
    "row throttled": Case(LIVE_HIDE, *ATTENTION, 1, fail_one_row(429)),
    "row rejected": Case(LIVE_HIDE, *ATTENTION, 1, fail_one_row(400)),
    "half committed": Case(LIVE_HIDE, "failed", 1, "Failed", "failed", 1, fail_second_half),
    "terminated": Case(
        LIVE_HIDE, "interrupted", 1, "Interrupted", "was interrupted", 3, terminate_while_throttled
    ),
}


@pytest.fixture
def environment(create_environment):
    return create_small_environment(create_environment, "cosmos")


@pytest.fixture
def comment_ids(environment):
    period_id = environment.list_published("CommentPeriod")[0]["_id"]
    record_ids = [r["_id"] for r in environment.list_published("Comment", period=period_id)]
    for record_id in record_ids:
        environment.eagle.update_record(record_id, read=PRIVATE)
    assert len(record_ids) == 3
    return record_ids


@pytest.fixture
def proxy(environment, cosmos_server, monkeypatch):
    """Between a job and the mirror. `environment.store` bypasses it."""
    with run_fault_proxy(cosmos_server) as proxy, use_default_signal_handlers():
        monkeypatch.setenv("COSMOS_ENDPOINT", proxy.url)
        yield proxy


def find_text(pattern, page):
    [text] = re.findall(pattern, page, re.DOTALL)
    return html.unescape(text)


def assert_outputs_agree(run, case, exit_code, stdout, alerts):
    result, verdict = run.result, run.verdict
    assert (exit_code, result["exit_code"]) == (case.exit_code, case.exit_code)
    assert result["status"] == case.status
    assert stdout.startswith(f"{verdict}\n")

    notebook = json.loads(run.read_text("repair.ipynb"))
    header = "".join(notebook["cells"][0]["source"])
    assert notebook["metadata"]["opslib"]["status"] == case.status
    assert find_text("<h2>(.*?)</h2>", header) == f"{case.label}: repair"
    assert find_text("<p><b>(.*?)</b></p>", header) == verdict.replace("\n", " ")

    report = run.read_text("report.html")
    assert find_text('<p class="status">([^:<]*)', report) == case.label
    assert find_text("<h1[^>]*>(.*?)</h1>", report) == verdict

    index = (run.path.parent / "index.html").read_text()
    assert find_text('<span class="badge [^>]*>(.*?)</span>', index) == case.label
    excerpt = find_text(r'data-label="result"[^>]*>(.+?)(?:\.{3})?\s*<', index)
    assert verdict.startswith(excerpt)

    assert len(alerts) == (case.alert_text is not None)
    for alert in alerts:
        assert re.search(rf" {case.alert_text}(, drift=\d+)? \(exit {case.exit_code}\)", alert)
        assert alert.endswith(f"Run: {run.name}.")


def assert_leaks_agree(run, case, environment, comment_ids, alerts):
    rows = environment.store.get_rows("comments", comment_ids)
    public_ids = {row["id"] for row in rows if "public" in row["read"]}
    assert (len(public_ids), run.result["leaks"]) == (case.leak_count, case.leak_count)
    assert set(run.result["leak_ids"]) == public_ids
    findings = run.read_csv("findings.csv")
    done_ids = {row["id"] for row in findings if row["action"].startswith("done:")}
    assert done_ids == set(comment_ids) - public_ids
    figure = find_text(r"<b>(\w+)</b> Leaks (?:left|now)", run.read_text("report.html"))
    assert figure == str(case.leak_count)
    for alert in alerts:
        assert f"The mirror still has {case.leak_count} leak" in run.verdict
        assert f"LEAK: the public can read {case.leak_count} record" in alert
        assert {key for key in comment_ids if key in alert} == public_ids


@pytest.mark.parametrize(
    "name", ["dry run", "throttled twice", "leaks left", "row throttled", "half committed"]
)
def test_repair_in_process_outputs_agree(
    environment, comment_ids, proxy, webhook_posts, monkeypatch, name
):
    monkeypatch.setattr("opslib.jobs.base.Clock", FakeClock)
    case = CASES[name]
    if case.add_faults:
        case.add_faults(proxy, comment_ids)

    run = run_command("repair", "--only", "comments", *case.flags)

    assert_outputs_agree(run, case, run.process.returncode, run.process.stdout, webhook_posts)
    assert_leaks_agree(run, case, environment, comment_ids, webhook_posts)
    if name == "throttled twice":
        assert len(proxy.list_requests(is_batch)) == 3


@pytest.mark.parametrize("name", ["row rejected", "terminated"])
def test_repair_in_kernel_outputs_agree(
    environment, comment_ids, proxy, webhook_posts, capfd, name
):
    case = CASES[name]
    case.add_faults(proxy, comment_ids)

    exit_code = main(["repair", "--only", "comments", *case.flags])

    stdout = capfd.readouterr().out
    run = RunOutput(stdout.splitlines()[-1])
    assert_outputs_agree(run, case, exit_code, stdout, webhook_posts)
    assert_leaks_agree(run, case, environment, comment_ids, webhook_posts)
    cells = json.loads(run.read_text("repair.ipynb"))["cells"]
    data = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
    last_text = [item["text/plain"] for item in data if "text/plain" in item][-1]
    assert "".join(last_text).startswith(run.verdict)


def test_repair_without_settings_outputs_agree(webhook_posts):
    run = run_command("repair", "--live")

    case = Case(("--live",), "failed", 2, "Failed", "failed", 0)
    assert_outputs_agree(run, case, run.process.returncode, run.process.stdout, webhook_posts)
    assert run.result["leaks"] is None
