"""The names that the manual of opslib 0.1.0 documents."""

import inspect
import re

import pytest

import opslib
from opslib.cli import main
from opslib.demi.cosmos import CosmosStore
from opslib.model.findings import Finding
from opslib.settings import MirrorSettings
from tests.compatibility.public_surface import collect_public_surface
from tests.compatibility.released_files import NOTIFICATION_ID, read_released_json

FLAGS = {
    "backfill": "dry-run force live only since state",
    "reconcile": "comments json only project",
    "repair": "allow-widen dry-run force hide-unpublished live only project state",
    "repush": "allow-email allow-widen concurrency dry-run from-run ids-file kind limit live rate "
    "since state",
    "undo": "dry-run live",
    "investigate": "help",
    "doctor": "sample",
    "runs": "job limit",
    "runs check": "max-age",
    "runs attach": "help",
    "notebooks": "help",
    "demo": "help",
    "sandbox": "empty lab",
}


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
    listed = {"help", *re.findall(r"--([a-z-]+)", capsys.readouterr().out)}
    assert set(FLAGS[command].split()) <= listed


def test_cosmos_store_accepts_settings_and_credential(monkeypatch):
    monkeypatch.setenv("COSMOS_ENDPOINT", "http://127.0.0.1:1")
    arguments = inspect.signature(CosmosStore).bind(MirrorSettings.load(), credential=object())
    assert "credential" in arguments.arguments


def test_finding_keeps_values():
    assert {finding.value for finding in Finding} >= {
        *("unpublishedOrDeleted", "eagleOnly", "aclMismatch", "staleContent", "misfiledParent"),
        *("duplicate", "unresolvedParent", "trackOnly", "hidden", "held"),
    }


def test_job_with_store_keyword_uses_that_store(open_released_environment):
    environment = open_released_environment(is_repaired=True)
    request_count = environment.store.requests

    assert opslib.Reconcile.run(store=environment.store).result.exit_code == 0
    assert environment.store.requests > request_count


def test_jobs_keep_steps_tables_columns_and_result_keys(
    open_released_environment, released_gateway
):
    open_released_environment(is_repaired=False).push_record(NOTIFICATION_ID)

    actual = collect_public_surface(NOTIFICATION_ID)

    expected = read_released_json("public-surface.json")
    missing = {
        f"{job}.{name}"
        for job, names in expected.items()
        for name in strip_check_counts(names) - strip_check_counts(actual[job])
    }
    assert not missing, "\n".join(sorted(missing))
