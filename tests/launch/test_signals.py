"""Stopping a real live backfill between two of its writes."""

import os
import signal
import threading
from contextlib import contextmanager
from functools import partial

import flask
import nbformat
import pytest

from opslib.cli import main
from opslib.runs.directory import RunDirectory
from opslib.runs.listing import StoredRun
from tests.support.fake_webhook import serve_webhook
from tests.support.processes import OPSLIB, get_only_run, has_ended, start_process, wait_until


@contextmanager
def start_blocked_backfill(create_environment):
    """Start a backfill that writes the lists, then blocks on Eagle until `unblock` is set."""
    request_received, unblock = threading.Event(), threading.Event()

    def block_request():
        if flask.request.args.get("dataset") == "ProjectNotification":
            request_received.set()
            unblock.wait(120)

    environment = create_environment(
        prepare=lambda app: app.before_request(block_request)
    ).seed_mirror("projects")
    with start_process(OPSLIB, "backfill", "--live") as launcher:
        try:
            assert request_received.wait(90)
            assert environment.list_rows("lists")
            yield environment, launcher, unblock
        finally:
            unblock.set()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=repr)
def test_stop_signal_ends_writes_and_records_interrupted(create_environment, number, request):
    # Under nohup the launcher would inherit an ignored SIGHUP, and keep ignoring it.
    request.addfinalizer(partial(signal.signal, number, signal.signal(number, signal.SIG_DFL)))
    with start_blocked_backfill(create_environment) as (environment, launcher, _):
        snapshot = environment.take_snapshot()
        launcher.send_signal(number)
        out, err = launcher.communicate()

    directory = RunDirectory(get_only_run())
    result = directory.read_result()
    assert (launcher.returncode, result.status) == (1, "interrupted")
    assert result.verdict in out.splitlines()
    assert out.endswith(f"\n{directory.path}\n")
    assert "Traceback" not in err
    assert has_ended(result.pid)
    assert environment.take_snapshot() == snapshot
    notebook = nbformat.read(directory.get_notebook_file("backfill"), as_version=4)
    assert "was interrupted" in notebook.cells[0].source
    assert "<title>Interrupted: backfill" in directory.report_file.read_text()


def test_sigterm_to_launcher_and_kernel_posts_once(create_environment, monkeypatch):
    with serve_webhook() as (url, posts):
        monkeypatch.setenv("OPSLIB_ALERT_WEBHOOK", url)
        with start_blocked_backfill(create_environment) as (_, launcher, _):
            os.kill(RunDirectory(get_only_run()).read_result().pid, signal.SIGTERM)
            launcher.terminate()
            launcher.communicate()

    assert RunDirectory(get_only_run()).read_result().status == "interrupted"
    assert ["interrupted" in text for text in posts] == [True]


def test_sigkill_of_launcher_stops_kernel_writes(create_environment):
    with start_blocked_backfill(create_environment) as (environment, launcher, unblock):
        directory, snapshot = RunDirectory(get_only_run()), environment.take_snapshot()
        launcher.kill()
        launcher.wait()
        unblock.set()
        wait_until(lambda: has_ended(directory.read_result().pid))

    assert environment.take_snapshot() == snapshot
    assert StoredRun(directory, directory.read_result()).status in ("interrupted", "killed")
    assert main(["runs", "attach", str(directory.get_notebook_file("backfill"))]) == 0
    assert "<title>Interrupted: backfill" in directory.report_file.read_text()
    assert main(["backfill", "--live"]) == 0
    assert len(environment.list_rows("comments")) == len(environment.list_published("Comment"))


def test_second_live_run_exits_2_and_names_first(create_environment, capsys):
    with start_blocked_backfill(create_environment) as (_, launcher, unblock):
        first = get_only_run()
        assert main(["repair", "--live"]) == 2
        unblock.set()
        launcher.communicate()

    assert first.name in capsys.readouterr().out
    assert launcher.returncode == 0
