"""Runs the scheduling guide's crontab lines and workflow step in a minimal environment."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml

from opslib.cli import main
from tests.support.environment import PRIVATE
from tests.support.processes import run_command

GUIDE = (Path(__file__).parents[2] / "docs/guides/scheduling.md").read_text()
OPSLIB_CRONTAB, PAPERMILL_CRONTAB = re.findall(r"```crontab\n(.*?)```", GUIDE, re.DOTALL)
(WORKFLOW,) = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", GUIDE, re.DOTALL))

FAKE_AZ = """#!/bin/sh
while [ "$1" != --scripts ]; do shift; done
printf 'Enable succeeded: \\n[stdout]\\n%s\\n\\n[stderr]\\n' "$(sh -c "$2")"
"""
"""Like run-command, it exits 0 whatever the script's exit code is."""
FAKE_RUNUSER = '#!/bin/sh\nexec sh -c "$4"\n'


@pytest.fixture
def host_variables(environment, tmp_path):
    """Write ~/opslib/env for a mirror with one leak, and return a scheduler's variables."""
    (tmp_path / "opslib").mkdir()
    variables = {name: os.environ[name] for name in ("EAGLE_API_BASE", "COSMOS_ENDPOINT")}
    variables["PATH"] = f"{Path(sys.executable).parent}:/usr/bin:/bin"
    exports = (f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    (tmp_path / "opslib/env").write_text("".join(exports))
    environment.eagle.update_record(environment.list_published("Document")[0]["_id"], read=PRIVATE)
    return {"HOME": str(tmp_path), "PATH": f"{tmp_path}/bin:/usr/bin:/bin"}


def run_crontab(crontab, variables):
    """Run each line once, and return the exit codes."""
    assert "%" not in crontab  # cron reads it as a newline
    commands = (line.split(maxsplit=5)[5] for line in crontab.splitlines())
    return [run_command(["/bin/sh", "-c"], line, env=variables).returncode for line in commands]


def run_workflow_step(step_id, variables, programs):
    (step,) = (s for s in WORKFLOW["jobs"]["reconcile"]["steps"] if s.get("id") == step_id)
    Path("bin").mkdir()
    for name, script in programs.items():
        Path("bin", name).write_text(script)
        Path("bin", name).chmod(0o755)
    variables = variables | step.get("env", {}) | {"VM_ID": "vm", "GITHUB_OUTPUT": "step-output"}
    return run_command(["bash", "-e", "-c"], step["run"], env=variables)


def assert_one_run_recorded(output):
    assert len(re.findall(r"\[reconcile\] projects: .* drift=1$", output, re.MULTILINE)) == 1
    (directory,) = Path("opslib/runs").glob("*-reconcile-*")
    file_names = {path.name for path in directory.iterdir()}
    assert {"reconcile.ipynb", "report.html", "findings.csv"} <= file_names


def test_opslib_crontab_with_leak_exits_3_and_passes_check(host_variables):
    assert run_crontab(OPSLIB_CRONTAB, host_variables) == [3, 0]
    assert_one_run_recorded(Path("opslib/nightly.log").read_text())


def test_papermill_crontab_with_leak_exits_1(host_variables):
    main(["notebooks", "opslib/notebooks"])

    assert run_crontab(PAPERMILL_CRONTAB, host_variables) == [1]
    assert_one_run_recorded(Path("opslib/nightly.log").read_text())


def test_workflow_step_with_leak_exits_3(host_variables):
    process = run_workflow_step(
        "reconcile", host_variables, {"az": FAKE_AZ, "runuser": FAKE_RUNUSER}
    )

    assert process.returncode == 3
    assert Path("step-output").read_text() == "exit_code=3\n"
    assert_one_run_recorded(process.stdout)


def test_workflow_step_without_exit_code_line_exits_1(host_variables):
    programs = {"az": "#!/bin/sh\necho 'Enable succeeded:'\n"}
    assert run_workflow_step("reconcile", host_variables, programs).returncode == 1


@pytest.mark.parametrize(
    ("state", "expected_commands", "expected_output"),
    [
        ("running", ["get-instance-view"], ""),
        ("starting", ["get-instance-view", "start"], ""),
        ("deallocated", ["get-instance-view", "start"], "started=true\n"),
    ],
)
def test_start_step_claims_only_stopped_vm(state, expected_commands, expected_output, tmp_path):
    Path("step-output").touch()
    programs = {"az": f'#!/bin/sh\necho "$2" >> az.log; echo PowerState/{state}\n'}

    process = run_workflow_step("start", {"PATH": f"{tmp_path}/bin:/usr/bin:/bin"}, programs)

    assert (process.returncode, Path("az.log").read_text().split()) == (0, expected_commands)
    assert Path("step-output").read_text() == expected_output


@pytest.mark.parametrize(
    ("scripts", "is_deallocated"),
    [
        ({}, True),
        ({"who": "echo operator pts/0"}, False),
        ({"pgrep": "echo 4321"}, False),
        ({"run-command": "echo Conflict >&2; exit 1"}, False),
    ],
    ids=["idle", "login", "process", "another run-command"],
)
def test_deallocate_step_leaves_vm_in_use_running(scripts, is_deallocated, tmp_path):
    scripts = {
        "az": '"$2" "$@"',
        "run-command": FAKE_AZ,
        "deallocate": "touch deallocated",
        "who": "true",
        "pgrep": "exit 1",
    } | scripts
    programs = {name: f"#!/bin/sh\n{script}\n" for name, script in scripts.items()}

    process = run_workflow_step("deallocate", {"PATH": f"{tmp_path}/bin:/usr/bin:/bin"}, programs)

    assert (process.returncode, Path("deallocated").exists()) == (0, is_deallocated)
