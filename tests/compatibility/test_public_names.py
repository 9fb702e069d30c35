"""The names that the manuals of the releases document."""

import inspect
import re
from pathlib import Path

import pytest
from pydantic_settings import BaseSettings

import opslib
from opslib import settings
from opslib.cli import main
from opslib.demi.cosmos import CosmosStore
from opslib.model.findings import Finding
from tests.compatibility.public_surface import collect_public_surface
from tests.compatibility.released_files import NOTIFICATION_ID, V0_2_0

FLAGS = {
    "backfill": "dry-run force live only reason since state summary",
    "reconcile": "comments from-run id ids-file json only project",
    "repair": "allow-widen dry-run force from-run hide-unpublished id ids-file live only plan "
    "project reason state",
    "repush": "allow-email allow-widen concurrency dry-run force from-run ids-file kind limit live "
    "rate reason since state",
    "undo": "allow-widen dry-run id live reason",
    "investigate": "help",
    "doctor": "sample",
    "run": "parameter",
    "runs": "job json limit",
    "runs show": "json",
    "runs verify": "digest json",
    "runs history": "json",
    "runs prune": "live older-than",
    "runs check": "max-age",
    "runs attach": "help",
    "notebooks": "replace",
    "snapshot": "project",
    "demo": "help",
    "sandbox": "empty from lab",
}
VARIABLES = {
    *("OPSLIB_SOURCE", "EAGLE_API_BASE", "SEED_FETCH_TIMEOUT_MS"),
    *("MONGODB_URI", "MONGODB_SERVICE_HOST", "MONGODB_PORT", "MONGODB_DATABASE"),
    *("MONGODB_USERNAME", "MONGODB_PASSWORD", "MONGODB_AUTHSOURCE"),
    *("COSMOS_ENDPOINT", "COSMOS_NOSQL_DATABASE", "COSMOS_KEY", "OPSLIB_RU_PER_SECOND"),
    *("DEMI_API_BASE", "DEMI_APIM_KEY"),
    *("OPSLIB_RUNS", "OPSLIB_OPERATOR", "OPSLIB_ALERT_WEBHOOK", "OPSLIB_ALERT_FORMAT"),
}
"""Without the proxy and certificate variables, which the tests of the HTTP client set."""
MANY_IDS = 20
"""More than a printed command lists, so that it names a file."""


def strip_check_counts(names):
    """The doctor's table titles include counts, such as `Checks: 10 ok`."""
    return {re.sub(r"\[Checks: [^]]*", "[Checks", name) for name in names}


@pytest.mark.parametrize(
    ("name", "exit_code"),
    [
        ("OpsError", 1),
        ("UsageError", 2),
        ("ReadError", 1),
        ("StoreError", 1),
        ("StepOrderError", 1),
        ("NotCleanError", 3),
    ],
)
def test_error_class_keeps_base_and_exit_code(name, exit_code):
    error = getattr(opslib, name)("message")
    assert isinstance(error, opslib.OpsError)
    assert error.exit_code == exit_code


@pytest.mark.parametrize("command", FLAGS)
def test_command_keeps_flags(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert main([*command.split(), "--help"]) == 0
    output = capsys.readouterr().out
    assert f"Usage: opslib {command}" in output
    listed = {"help", *re.findall(r"--([a-z-]+)", output)}
    assert set(FLAGS[command].split()) <= listed


def test_settings_keep_variables():
    classes = (value for _, value in inspect.getmembers(settings, inspect.isclass))
    models = [model for model in classes if issubclass(model, BaseSettings)]
    assert {name.upper() for model in models for name in model.model_fields} >= VARIABLES


def test_cosmos_store_accepts_settings_and_credential(monkeypatch):
    monkeypatch.setenv("COSMOS_ENDPOINT", "http://127.0.0.1:1")
    arguments = inspect.signature(CosmosStore).bind(
        settings.MirrorSettings.load(), credential=object()
    )
    assert "credential" in arguments.arguments


def test_finding_keeps_values():
    assert {finding.value for finding in Finding} >= {
        *("unpublishedOrDeleted", "eagleOnly", "aclMismatch", "staleContent", "misfiledParent"),
        *("duplicate", "unresolvedParent", "trackOnly", "hidden", "held"),
        *("parentFieldsPending", "planStale"),
    }


def test_job_with_store_keyword_uses_that_store(open_released_environment):
    environment = open_released_environment(is_repaired=True)
    request_count = environment.store.requests

    assert opslib.Reconcile.run(store=environment.store).result.exit_code == 0
    assert environment.store.requests > request_count


def test_jobs_keep_steps_tables_columns_and_result_keys(
    release, open_released_environment, released_gateway
):
    open_released_environment(is_repaired=False).push_record(NOTIFICATION_ID)

    actual = collect_public_surface(NOTIFICATION_ID)

    expected = release.read_json("public-surface.json")
    missing = {
        f"{job}.{name}"
        for job, names in expected.items()
        for name in strip_check_counts(names) - strip_check_counts(actual[job])
    }
    assert not missing, "\n".join(sorted(missing))


@pytest.mark.parametrize("release", [V0_2_0], ids=["0.2.0"])
def test_jobs_keep_names_of_ids_files(open_released_environment, released_gateway):
    environment = open_released_environment(is_repaired=True)
    eagle, document = environment.eagle, environment.get_document()
    taken_down_row = environment.get_row("documents", document["_id"]) | {"read": ["staff"]}
    [period] = environment.list_published("CommentPeriod", project=NOTIFICATION_ID)
    [comment, *_] = environment.list_published("Comment", period=period["_id"])
    for number in range(MANY_IDS):
        document_id, period_id, comment_id = (f"{p}{number:022d}" for p in ("aa", "bb", "cc"))
        eagle.put_record(document | {"_id": document_id})
        environment.add_row(
            "documents",
            taken_down_row | {"id": document_id, "eagleId": document_id, "isPublished": False},
        )
        eagle.put_record(period | {"_id": period_id})
        eagle.put_record(comment | {"_id": comment_id, "period": period_id})
    environment.edit_row("documents", document["_id"], read=["staff"])
    environment.edit_row("projects", "2", read=["staff"], opslibHidden=None)
    eagle.update_record(environment.get_row("projects", "2")["eagleId"], read=document["read"])
    Path("ids.txt").write_text(f"{document['_id']}\n{'f' * 24}\n")

    runs = [
        opslib.Repair.run(only="projects,documents,comments"),
        opslib.Repush.run(kind="document", ids_file="ids.txt"),
    ]

    assert {path.name for run in runs for path in run.folder.path.iterdir()} >= {
        *("missing-parents.txt", "possible-takedowns.txt", "possible-takedowns-project.txt"),
        *("held-document.txt", "not-in-mongodb.txt"),
    }
