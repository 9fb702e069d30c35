import sys
from pathlib import Path

import pytest

from opslib.cli import main
from opslib.cli.jobs import JOBS
from tests.support.in_process import LAUNCH_JOB_TARGET
from tests.support.processes import run_command
from tests.support.stored_runs import create_stored_run


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["recncile"], "reconcile"),
        (["reconcile", "--live"], 'See "opslib reconcile --help"'),
        (["backfill", "--live", "false"], 'Unexpected argument "false"'),
        (["reconcile", "--store"], "DEMI's own timer"),
        (["backfill", "--live", "--dry-run"], "contradict"),
        (["backfill", "--live", "--only", ""], "--only needs a value"),
        (["backfill", "--state", "--live"], "--state"),
        (["backfill", "--only", "lists", "--only", "comments"], "multiple times"),
        (["backfill", "--only", "coments"], '"coments" is unknown'),
        (["backfill", "--since", "last week"], "2026-01-31"),
        (["repair", "--project", " "], "--project needs a value"),
        (["repair", "--project", "101,102"], "it has 2 ids"),
        (["repair", "--project", "none"], "Invalid project"),
        (["backfill", "--since", "null"], "since"),
        (["repush", "--limit", "none"], "Invalid limit"),
        (["repush", "--concurrency", "0"], "concurrency"),
        (["repush", "--kind", "projectNotification", "--since", "2026-01-01"], "remove --since"),
        (["investigate"], "requires an argument"),
        (["runs", "--limit", "0"], "--limit"),
        (["runs", "--job", "reconsile"], "Choose from backfill, reconcile"),
        (["runs", "show", "yesterday"], 'No run named "yesterday"'),
        (["runs", "history", "nonsense"], "Invalid ID"),
        (["runs", "prune"], "--older-than"),
        (["runs", "prune", "--older-than", "6m", "--live"], "months"),
        (["runs", "verify", "--digest", "0" * 64], "needs a RUN"),
        (["run", "missing.ipynb"], "Cannot read"),
        (["run", "takedown", "-p", "tciket", "1"], 'Did you mean "ticket"?'),
        (["run", "takedown", "-p", "live", "maybe"], "Invalid live"),
        (["run", "takedown", "-p", "ticket", ""], "Invalid ticket: it is blank"),
        (["run", "takedown", "-p", "live", "no", "-p", "live", "yes"], "twice"),
        (["notebooks", ""], "blank"),
    ],
    ids=str,
)
def test_main_with_bad_argument_exits_2_without_run(arguments, problem, capsys):
    assert main(arguments) == 2

    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert problem in err
    assert not Path("runs").exists()


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.name)
def test_help_lists_every_job_parameter(job, capsys):
    assert main([job.name, "--help"]) == 0

    text = capsys.readouterr().out
    for name in job.model.model_fields:
        assert "--" + name.replace("_", "-") in text


def test_main_imports_no_large_library():
    script = "import sys; from opslib.cli import main; main(['runs']); print(*sys.modules)"
    loaded = run_command([sys.executable, "-c", script]).stdout.split()

    assert "opslib.cli.runs" in loaded
    assert not {"pandas", "nbformat", "azure", "papermill", "flask"} & {*loaded}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["undo", "RUN", "--live"], {"run_id": "RUN", "live": True}),
        (["undo", "--live", "RUN"], {"run_id": "RUN", "live": True}),
        (["investigate", "351"], {"id": "351"}),
        (["repair", "--id", "1,2", "--id", "3"], {"id": ["1", "2", "3"]}),
        (["repair", "--dry-run", "--reason=-x"], {"reason": "-x"}),
    ],
    ids=str,
)
def test_command_passes_parsed_parameters_to_launcher(arguments, expected, monkeypatch):
    launched_parameters = []

    def record_launch(job, parameters):
        launched_parameters.append(parameters.model_dump(mode="json", exclude_defaults=True))
        return create_stored_run(job=job)[0]

    monkeypatch.setattr(LAUNCH_JOB_TARGET, record_launch)

    assert main(arguments) == 0
    assert launched_parameters == [expected]
