"""The package as a user gets it, away from the checkout."""

import shutil
import site
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_checked(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_demo_runs_from_built_wheel(tmp_path, monkeypatch):
    source, venv = tmp_path / "source", tmp_path / "venv"
    for directory in ("opslib", "notebooks"):
        shutil.copytree(ROOT / directory, source / directory)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    run_checked(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    shutil.rmtree(source)
    run_checked(sys.executable, "-m", "venv", "--without-pip", venv)
    python = venv / "bin" / "python"
    [wheel] = tmp_path.glob("*.whl")
    run_checked(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel)
    # The dependencies are borrowed. A path named in a .pth file does not bring its own .pth files,
    # so the editable install of the checkout stays out of sight.
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    monkeypatch.setenv("OPSLIB_ALERT_WEBHOOK", "not-for-the-demo")

    output = run_checked(venv / "bin" / "opslib", "demo")

    assert run_checked(python, "-c", "import opslib; print(opslib.__file__)").startswith(str(venv))
    reports = [Path(line.strip()) for line in output.splitlines() if line.endswith("report.html")]
    jobs = [report.parent.name.split("-")[1] for report in reports]
    assert jobs == ["backfill", "reconcile", "repair", "repair", "reconcile", "takedown"]
    for job, report in zip(jobs, reports, strict=True):
        files = {path.name for path in report.parent.iterdir()}
        assert files >= {f"{job}.ipynb", "result.json", "findings.csv", "report.html"}
    assert "Drift in 99 of " in output
    assert output.count("No drift in ") == 1
