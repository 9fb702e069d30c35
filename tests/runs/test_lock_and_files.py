import os
import sys
from pathlib import Path

import pytest

from opslib.errors import OpsError, UsageError
from opslib.runs.directory import RunDirectory
from opslib.runs.files import write_atomically
from opslib.runs.lock import acquire_lock
from tests.support.processes import start_process
from tests.support.stored_runs import create_stored_run

LOCK_SCRIPT = """
import sys, time
from opslib.runs.lock import acquire_lock
with acquire_lock(sys.argv[1], run="first"):
    print(flush=True)
    time.sleep(120)
"""


def test_acquire_lock_names_owner_and_is_released_on_kill(tmp_path):
    mirror = f"the mirror {tmp_path}"
    with start_process([sys.executable, "-c", LOCK_SCRIPT], mirror) as first:
        first.stdout.readline()
        expected_error = pytest.raises(
            UsageError, match=rf"Run first \(process {first.pid}\) is using"
        )
        with expected_error, acquire_lock(mirror, run=Path("second")):
            pass
        with acquire_lock(f"another {tmp_path}", run=Path("third")):
            pass

    with acquire_lock(mirror, run=Path("second")):
        pass


def test_write_atomically_on_full_disk_keeps_only_old_file(monkeypatch, tmp_path):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "result.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)

    with pytest.raises(OSError, match="No space"):
        write_atomically(path, "new")
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


def test_find_run_accepts_name_path_or_file():
    directory, _ = create_stored_run()
    name = directory.path.name

    for reference in (name, f"{name}/", f" {name}\n", f"runs/{name}", directory.findings_file):
        assert RunDirectory.find_run(reference) == directory
    with pytest.raises(UsageError, match='No run named "yesterday"'):
        RunDirectory.find_run("yesterday")


def test_read_result_of_later_format_raises():
    directory, _ = create_stored_run()
    text = directory.result_file.read_text()
    directory.result_file.write_text(text.replace('"format": 1', '"format": 2'))

    with pytest.raises(OpsError, match="a later opslib wrote it"):
        directory.read_result()


def test_find_run_with_truncated_result_returns_directory():
    directory, _ = create_stored_run()
    directory.result_file.write_text('{"format": 1, "jo')

    assert RunDirectory.find_run(directory.path.name) == directory


@pytest.mark.parametrize("reference", ["", " ", "~no-such-user/run"])
def test_find_run_without_name_raises_even_inside_run_directory(reference, monkeypatch):
    monkeypatch.chdir(create_stored_run()[0].path)

    with pytest.raises(UsageError, match="No run named"):
        RunDirectory.find_run(reference)


def test_write_result_with_lone_surrogate_replaces_it():
    directory, result = create_stored_run(summary=["Plan \ud83c"])

    assert directory.read_result() == result.model_copy(update={"summary": ["Plan ?"]})
