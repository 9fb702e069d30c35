import os
import shlex
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

from opslib.cli import main
from opslib.launch.jupyter_extension import _load_jupyter_server_extension
from tests.support.processes import OPSLIB, start_process
from tests.support.stored_runs import create_stored_run

SNAPSHOT = Path(__file__).parents[1] / "compatibility/v0_2_0/drifted.snapshot"


def test_sandbox_from_snapshot_on_sighup_deletes_mirror_runs_and_state(tmp_path, monkeypatch):
    (temporary_directory := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    variables = {}
    with start_process(OPSLIB, "sandbox", "--from", SNAPSHOT) as process:
        while (line := process.stdout.readline()).startswith("export "):
            variables.update([shlex.split(line)[1].split("=", 1)])
        process.send_signal(signal.SIGHUP)
        assert process.wait() == 0

    for name in ("OPSLIB_RUNS", "OPSLIB_BACKFILL_STATE", "XDG_STATE_HOME"):
        assert Path(variables[name]).is_relative_to(temporary_directory)
    assert list(temporary_directory.iterdir()) == []


def test_sandbox_lab_when_jupyterlab_fails_exits_1(tmp_path, monkeypatch, capfd):
    Path("jupyterlab.py").write_text("import sys; print(*sys.argv, file=sys.stderr); sys.exit(7)")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    assert main(["sandbox", "--lab", "--from", str(SNAPSHOT)]) == 1

    error_text = capfd.readouterr().err
    assert "JupyterLab exited with code 7" in error_text
    assert {"--allow-root", "opslib.launch.jupyter_extension=True"} <= set(error_text.split())
    assert not Path("runs").exists()


def test_jupyter_extension_with_write_access_reports_run_files_as_read_only():
    directory, _ = create_stored_run()
    manager = SimpleNamespace(root_dir="runs", is_writable=lambda path: True)

    _load_jupyter_server_extension(SimpleNamespace(contents_manager=manager))

    assert not manager.is_writable(f"/{directory.path.name}/reconcile.ipynb")
    assert manager.is_writable("lab/reconcile.ipynb")
