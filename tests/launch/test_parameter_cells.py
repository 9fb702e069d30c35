"""`opslib run` finds the parameters cell by its tag, and reads it as IPython does."""

from pathlib import Path

import pytest

from tests.support.small_corpus import create_small_environment
from tests.support.user_notebooks import run_user_notebook


def test_run_two_parameters_cells_exits_2_without_running(capfd):
    def tag_second_cell(notebook):
        notebook["cells"][1]["metadata"]["tags"] = ["parameters"]

    exit_code = run_user_notebook(
        "live = False",
        "live = True",
        "open(f'live-{live}', 'w').close()",
        arguments=["-p", "live", "false"],
        edit=tag_second_cell,
    )

    assert (exit_code, list(Path().glob("live-*"))) == (2, [])
    assert "parameters" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("parameters", "arguments", "expected_label"),
    [
        pytest.param("# Parameters\nlabel = 'default'", [], "default", id="comment"),
        pytest.param(
            "directory = %pwd\nfiles = !echo\nlabel = 'default'",
            ["-p", "label", "given"],
            "given",
            id="magics",
        ),
    ],
)
def test_run_valid_parameters_cell_runs_job(
    create_environment, parameters, arguments, expected_label
):
    create_small_environment(create_environment)

    exit_code = run_user_notebook(
        parameters,
        "import opslib\nrun = opslib.Reconcile.run(only='lists')",
        "open(f'label-{label}', 'w').close()",
        arguments=arguments,
    )

    assert (exit_code, list(Path().glob("label-*"))) == (0, [Path(f"label-{expected_label}")])
