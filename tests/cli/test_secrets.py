"""What must reach no output, and no saved file but the journal."""

import csv
import json
import os
import stat
from pathlib import Path
from urllib.parse import quote

import flask
import pytest
from pymongo import MongoClient

import opslib
from opslib.cli import main
from opslib.sandbox.wsgi_server import serve_app
from tests.support.environment import PRIVATE
from tests.support.fake_gateway import KEY, FakeGateway, build_record
from tests.support.fake_webhook import TOKEN, serve_webhook
from tests.support.processes import PAPERMILL, run_command

PASSWORD = "url-pa55/word"
TEXT, AUTHOR = "planted-words-of-a-comment", "planted-name-of-an-author"


@pytest.fixture
def create_planted_environment(create_environment, monkeypatch):
    """Return a function that creates a mirror with drifted comments, and sets every secret."""
    with serve_webhook("500 Internal Server Error") as (webhook, posts):

        def create(prepare=None):
            environment = create_environment("cosmos", prepare=prepare).seed_mirror()
            eagle = os.environ["EAGLE_API_BASE"]
            login = f"://reader:{quote(PASSWORD, safe='')}@"
            monkeypatch.setenv("EAGLE_API_BASE", eagle.replace("://", login))
            monkeypatch.setenv("OPSLIB_ALERT_WEBHOOK", webhook)
            private = {"comment": TEXT, "author": AUTHOR, "isAnonymous": False}
            ids = [record["_id"] for record in environment.list_published("Comment")[-4:]]
            missing, edited, stale, unpublished = ids
            environment.remove_row("comments", missing)
            for comment in (missing, edited):
                environment.eagle.update_record(comment, **private)
            for comment in (stale, unpublished):
                environment.edit_row("comments", comment, **private)
            environment.eagle.update_record(unpublished, read=PRIVATE)
            environment.planted, environment.posts = ids, posts
            return environment

        yield create


def assert_nothing_leaked(*outputs):
    secrets = [os.environ.get("COSMOS_KEY", KEY), KEY, PASSWORD, quote(PASSWORD, safe=""), TOKEN]
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert {"report.html", "result.json"} <= {path.name for path in files}
    for location, text in [*enumerate(outputs), *((path, path.read_text()) for path in files)]:
        is_journal = str(location).endswith("journal.jsonl")
        for secret in secrets if is_journal else [*secrets, TEXT, AUTHOR]:
            assert secret not in text, location


def test_every_job_and_runs_command_leaks_no_secret(create_planted_environment, capfd):
    environment = create_planted_environment()
    document = environment.list_published("Document")[-1]["_id"]
    environment.eagle.update_record(document, displayName='=HYPERLINK("x")')

    assert main(["reconcile", "--comments"]) == 3
    assert main(["investigate", environment.planted[1]]) == 3
    assert main(["doctor", "--sample", "5"]) == 0  # no push wrote a row, so none is sampled
    assert main(["backfill", "--only", "comments"]) == 0
    assert main(["run", "takedown", "-p", "record_id", environment.planted[3]]) == 3
    opslib.Repair.run(hide_unpublished=True)
    assert main(["repair", "--live", "--hide-unpublished"]) == 0
    (journal,) = Path("runs").glob("*-repair-*/journal.jsonl")
    assert main(["undo", journal.parent.name, "--live"]) == 3  # it skips the unpublished comment

    for arguments in (["--json"], ["show", journal.parent.name], ["verify"]):
        assert main(["runs", *arguments]) == 0
    for record_id in environment.planted:
        assert main(["runs", "history", record_id, "--json"]) == 0

    file_names = {path.name for path in Path("runs").rglob("*.*")}
    assert file_names >= {"diffs.csv", "index.html", "manifest.json", "plan.jsonl", "pairings.json"}
    assert_nothing_leaked(*capfd.readouterr(), *environment.posts)
    assert TEXT in journal.read_text()
    assert stat.S_IMODE(journal.stat().st_mode) == 0o600
    findings = min(Path("runs").glob("*-reconcile-*/findings.csv"))
    rows = csv.DictReader(findings.read_text(encoding="utf-8-sig").splitlines())
    names = {row["id"]: row["name"] for row in rows}
    assert names.keys() >= {*environment.planted}
    assert names[document] == """'=HYPERLINK("x")"""


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (400, f'{{"message": "{TEXT} by {AUTHOR} for {PASSWORD}"}}'),
        (
            200,
            json.dumps([{"total_items": 1, "results": [{"comment": TEXT, "author": AUTHOR}]}]),
        ),
    ],
    ids=["error_body", "wrapped_body"],
)
def test_failure_on_response_with_secrets_leaks_none(
    create_planted_environment, capfd, status, body
):
    def respond():
        if flask.request.path.endswith("/comment"):
            return flask.Response(body, status, {"x-total-count": "1"}, mimetype="application/json")
        return None

    environment = create_planted_environment(lambda app: app.before_request(respond))

    assert main(["repair", "--live", "--only", "comments"]) == 1

    assert environment.posts
    assert_nothing_leaked(*capfd.readouterr(), *environment.posts)


def test_papermill_run_with_store_error_leaks_no_secret(
    create_planted_environment, monkeypatch, capfd
):
    environment = create_planted_environment()
    monkeypatch.setenv("COSMOS_NOSQL_DATABASE", "missing")
    main(["notebooks", "."])

    process = run_command(
        PAPERMILL, "repair.ipynb", "out.ipynb", "--log-output", "-p", "live", True
    )

    assert process.returncode == 1
    assert "missing" in process.stderr
    assert main(["runs", "attach", "out.ipynb"]) == 0
    assert_nothing_leaked(process.stdout, process.stderr, *capfd.readouterr(), *environment.posts)


def test_repush_rejected_by_gateway_or_mongodb_leaks_no_secret(mongod, monkeypatch, capfd):
    gateway = FakeGateway()
    gateway.respond = lambda *_: ({"error": f"Invalid comment {TEXT} by {AUTHOR}, key {KEY}"}, 400)
    with MongoClient(mongod) as client, serve_app(gateway.app) as url:
        client["planted"]["epic"].insert_one(
            build_record("Comment", 1, comment=TEXT, author=AUTHOR)
        )
        monkeypatch.setenv("DEMI_API_BASE", url)
        monkeypatch.setenv("DEMI_APIM_KEY", KEY)
        monkeypatch.setenv("MONGODB_URI", f"{mongod}/planted")
        assert main(["repush", "--kind", "comment", "--live"]) == 3

        login = f"://nobody:{quote(PASSWORD, safe='')}@"
        monkeypatch.setenv("MONGODB_URI", f"{mongod}/planted".replace("://", login))
        assert main(["repush", "--kind", "comment", "--live"]) == 1

    assert TEXT in str(gateway.pushes)
    assert_nothing_leaked(*capfd.readouterr())
