import os
import shlex
import signal
import stat
import subprocess
import sys
from compression import zstd
from operator import itemgetter

import pytest

from opslib import OpsError, Reconcile, Repair, Undo, UsageError, read_records, read_rows
from opslib.extract.snapshot import save_snapshot
from opslib.extract.snapshot_file import Side, SnapshotBatch, read_snapshot, write_snapshot
from opslib.model.kinds import DOCUMENTS, KINDS
from opslib.model.rows import strip_system_fields
from opslib.sandbox.drift import simulate_lost_pushes
from opslib.sandbox.environment import open_snapshot_sandbox
from tests.support.environment import PRIVATE, get_drift, get_findings, run_cli
from tests.support.in_process import run_cli_in_process


@pytest.fixture
def path(tmp_path):
    return tmp_path / "incident.snapshot"


def write_documents(path, count=250):
    items = [{"id": f"{index:024x}", "text": os.urandom(20).hex()} for index in range(count)]
    write_snapshot(path, {}, [SnapshotBatch(Side.DEMI, DOCUMENTS, items)])
    return items


@pytest.mark.parametrize("api_version", ["january", "december"])
def test_open_snapshot_sandbox_reproduces_findings_and_data(create_environment, path, api_version):
    environment = create_environment(api_version=api_version).seed_mirror()
    environment.inject_id_collision()
    simulate_lost_pushes(environment.eagle)
    environment.eagle.update_record(environment.list_published("Project")[0]["_id"], read=PRIVATE)
    environment.eagle.update_record(
        environment.list_published("RecentActivity")[0]["_id"], status="draft", headline="\ud83c"
    )
    findings = get_findings(Reconcile.run(comments=True))
    frames = {kind: (read_records(kind), read_rows(kind)) for kind in KINDS}

    save_snapshot(path)

    with open_snapshot_sandbox(path) as sandbox, sandbox.patch_environment():
        assert get_findings(Reconcile.run(comments=True)) == findings
        for kind, (records, rows) in frames.items():
            assert read_records(kind).equals(records)
            assert read_rows(kind).equals(rows)
        assert list(sandbox.store.scan_rows("chunks")) == []


def test_open_snapshot_sandbox_repair_and_undo_change_only_copy(each_environment, path):
    each_environment.inject_id_collision()
    save_snapshot(path)
    original_rows, original_bytes = each_environment.take_snapshot(), path.read_bytes()

    with open_snapshot_sandbox(path) as sandbox, sandbox.patch_environment():
        before = sorted(
            map(strip_system_fields, sandbox.store.scan_rows("comments")), key=itemgetter("id")
        )
        repair = Repair.run(live=True)
        assert get_drift(Reconcile.run(comments=True)) == set()
        Undo.run(run_id=repair.result.run, live=True)
        after = sorted(
            map(strip_system_fields, sandbox.store.scan_rows("comments")), key=itemgetter("id")
        )

    assert after == before
    assert (each_environment.take_snapshot(), path.read_bytes()) == (original_rows, original_bytes)


def test_save_snapshot_project_includes_moved_records_and_nothing_else(environment, path):
    first, second, third = (project["_id"] for project in environment.list_published("Project")[:3])
    moved_out = environment.list_published("Document", project=first)[0]["_id"]
    moved_in = environment.list_published("Document", project=third)[0]["_id"]
    environment.eagle.update_record(moved_out, project=second)
    environment.eagle.update_record(moved_in, project=first)

    save_snapshot(path, environment.get_project_row(first)["id"])

    document_ids = {r["_id"] for r in environment.list_published("Document", project=first)}
    assert set(read_rows("documents", snapshot=path)["id"]) == document_ids | {moved_out}
    assert set(read_records("projects", snapshot=path)["_id"]) == {first, second, third}
    with open_snapshot_sandbox(path) as sandbox, sandbox.patch_environment():
        assert get_drift(Reconcile.run(comments=True)) == {
            ("documents", "misfiledParent", moved_out),
            ("documents", "misfiledParent", moved_in),
        }


def test_save_snapshot_unknown_project_raises_and_leaves_no_file(environment, path):
    with pytest.raises(UsageError, match="Neither side"):
        save_snapshot(path, "f" * 24)
    assert list(path.parent.glob("*snapshot*")) == []


def test_write_snapshot_existing_file_is_kept(path):
    path.write_text("evidence")
    with pytest.raises(UsageError, match="already exists"):
        write_documents(path)
    assert path.read_text() == "evidence"


def test_write_snapshot_failed_read_leaves_no_file(path):
    def generate_batches():
        yield SnapshotBatch(Side.DEMI, DOCUMENTS, [{"id": "1"}])
        raise OpsError("the read failed")

    with pytest.raises(OpsError, match="the read failed"):
        write_snapshot(path, {}, generate_batches())
    assert list(path.parent.iterdir()) == []


def test_read_snapshot_complete_file_returns_items(path):
    items = write_documents(path)
    assert [item for batch in read_snapshot(path) for item in batch.items] == items


def test_read_snapshot_any_truncation_or_bit_flip_raises(path):
    write_documents(path)
    content = path.read_bytes()
    offsets = [*range(8, len(content), 211), *range(len(content) - 8, len(content))]
    variants = [b"", *(content[:offset] for offset in offsets)]
    variants += [content[:n] + bytes([content[n] ^ 1]) + content[n + 1 :] for n in offsets]
    lines = zstd.decompress(content).splitlines(keepends=True)
    variants += [zstd.compress(b"".join(lines[:n] + lines[n + 1 :])) for n in range(len(lines))]
    for variant in variants:
        path.write_bytes(variant)
        with pytest.raises(UsageError, match="corrupt"):
            read_rows("documents", snapshot=path)


def test_read_snapshot_newer_format_raises(path):
    path.write_bytes(zstd.compress(b'{"format":"opslib-snapshot","version":2}\n'))
    with pytest.raises(UsageError, match="format 2"):
        list(read_snapshot(path))


def test_snapshot_command_writes_private_file_that_sandbox_serves(environment, path, monkeypatch):
    assert run_cli_in_process("snapshot", path).returncode == 0
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    environment.eagle.delete_record(environment.list_published("Document")[0]["_id"])

    command = [sys.executable, "-m", "opslib", "sandbox", "--from", str(path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            while (line := process.stdout.readline()).startswith("export "):
                monkeypatch.setenv(*shlex.split(line)[1].split("=", 1))
            assert len(read_records("documents")) == 60
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0


def test_sandbox_command_truncated_snapshot_exits_2(path):
    write_documents(path)
    path.write_bytes(path.read_bytes()[:-1])
    completed = run_cli("sandbox", "--from", path)
    assert (completed.returncode, completed.stdout) == (2, "")
