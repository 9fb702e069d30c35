import hashlib
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opslib.cli import main
from opslib.errors import UsageError
from opslib.runs.manifest import find_changed_files, require_unaltered, write_manifest
from tests.support.stored_runs import create_run_with_manifest, create_stored_run


def run_verify(capsys, *arguments):
    """Return the exit code, and each run's verification by name."""
    exit_code = main(["runs", "verify", "--json", *map(str, arguments)])
    return exit_code, {item["run"]: item for item in json.loads(capsys.readouterr().out)}


def overwrite_file(path, text):
    path.unlink(missing_ok=True)
    path.write_text(text)


def test_manifest_has_sha256_of_each_file():
    directory = create_run_with_manifest()

    assert json.loads(directory.manifest_file.read_text())["files"] == {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in (directory.result_file, directory.findings_file)
    }


@pytest.mark.parametrize(
    ("name", "text", "expected_change"),
    [
        ("findings.csv", "id,kind,finding\n", "modified"),
        ("result.json", "{", "modified"),
        ("findings.csv", None, "missing"),
        ("result.json", None, "missing"),
        ("manifest.json", None, "missing"),
        ("manifest.json", "{", "unreadable"),
        ("journal.jsonl", "{}\n", "added"),
    ],
)
def test_verify_with_changed_file_names_it_and_exits_1(name, text, expected_change, capsys):
    intact, altered = create_run_with_manifest().path, create_run_with_manifest().path
    if text is None:
        (altered / name).unlink()
    else:
        overwrite_file(altered / name, text)

    exit_code, runs = run_verify(capsys)

    assert exit_code == 1
    assert runs[altered.name]["changed_files"] == {name: expected_change}
    assert runs[intact.name]["integrity"] == "verified"
    assert main(["runs", "verify", intact.name]) == 0
    assert main(["runs", "verify", altered.name]) == 1
    assert f"{altered.name}/{name}: {expected_change}" in capsys.readouterr().out


@given(st.data())
def test_find_changed_files_detects_any_changed_byte(data):
    directory = create_run_with_manifest()
    path = data.draw(st.sampled_from(["result.json", "findings.csv"]))
    content = bytearray((directory.path / path).read_bytes())
    content[data.draw(st.integers(0, 50))] ^= data.draw(st.integers(1, 255))
    (directory.path / path).write_bytes(content)

    assert find_changed_files(directory) == {path: "modified"}


def test_verify_of_run_without_manifest_is_unverified(capsys):
    directory, _ = create_stored_run()

    exit_code, runs = run_verify(capsys)

    assert (exit_code, runs[directory.path.name]["integrity"]) == (0, "unverified")


def test_verify_with_truncated_result_and_no_manifest_exits_1(capsys):
    directory, _ = create_stored_run()
    directory.result_file.write_text("{")

    exit_code, runs = run_verify(capsys)

    assert exit_code == 1
    assert runs[directory.path.name]["changed_files"] == {"result.json": "unreadable"}


def test_verify_with_deleted_related_run_exits_1_until_it_is_listed_as_pruned(capsys):
    deleted, renamed = create_run_with_manifest().path, create_run_with_manifest().path
    create_run_with_manifest(related_runs={"previous": deleted.name, "from_run": renamed.name})
    renamed.rename(renamed.with_name("INC-1"))
    shutil.rmtree(deleted)

    exit_code, runs = run_verify(capsys)

    assert (exit_code, runs[deleted.name]["integrity"]) == (1, "missing")
    deleted.with_name("pruned-runs.txt").write_text(f"{deleted.name}\n")
    assert run_verify(capsys)[0] == 0


def test_verify_of_moved_run_with_resumed_checkpoint_passes(capsys, tmp_path):
    directory = create_run_with_manifest()
    (directory.path / "repush.state.comment.json").write_text("{}")
    for name in ("Thumbs.db", "desktop.ini", "~$findings.csv", "report.html:Zone.Identifier"):
        (directory.path / name).touch()
    (directory.path / ".ipynb_checkpoints").mkdir()

    exit_code, runs = run_verify(capsys, shutil.move(directory.path, tmp_path / "archived"))

    assert (exit_code, runs["archived"]["integrity"]) == (0, "verified")


def test_verify_with_digest_detects_rewritten_manifest(capsys):
    directory = create_run_with_manifest()
    digest = hashlib.sha256(directory.manifest_file.read_bytes()).hexdigest()
    assert run_verify(capsys, directory.path, "--digest", digest.upper())[0] == 0
    overwrite_file(directory.findings_file, "id,kind,finding\n")
    write_manifest(directory)

    assert run_verify(capsys, directory.path)[0] == 0
    assert run_verify(capsys, directory.path, "--digest", digest)[0] == 1


def test_require_unaltered_checks_only_named_files():
    directory = create_run_with_manifest()
    overwrite_file(directory.result_file, "{")
    require_unaltered(directory, directory.findings_file, directory.journal_file)
    overwrite_file(directory.journal_file, "{}\n")

    for path in (directory.result_file, directory.journal_file):
        with pytest.raises(UsageError, match=f"{path.name} does not match"):
            require_unaltered(directory, path)
