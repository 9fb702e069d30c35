"""What launching a notebook costs beside bare papermill, and what a year of run history adds.

Each opslib figure is a whole command, here a reconcile of the sandbox with its injected drift.
Run it in an environment without JupyterLab, which slows papermill's own start.
"""

import argparse
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import nbformat

from benchmarks.resource_monitor import measure_commands
from benchmarks.run_history import NIGHT_COUNT, copy_to_earlier_nights, get_latest_run
from opslib.sandbox.environment import open_sandbox
from tests.support.servers import is_setting

OPSLIB = [sys.executable, "-m", "opslib"]
RECONCILE = [*OPSLIB, "reconcile", "--comments"]
PAPERMILL = [sys.executable, "-m", "papermill", "--kernel", "python3", "in.ipynb", "out.ipynb"]
BARE = "bare papermill, importing pandas"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launch_cost", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="the figures are their medians")
    results = defaultdict(list)
    for _ in range(parser.parse_args().rounds):
        for name, result in measure_round():
            results[name].append(result)

    def get_median(name, metric):
        return median(result[metric] for result in results[name])

    for name in results:
        wall = get_median(name, "wallSeconds")
        print(
            f"{name}: {wall:.2f} s ({wall / get_median(BARE, 'wallSeconds'):.2f}x), "
            f"{get_median(name, 'cpuSeconds'):.2f} s of CPU, "
            f"{get_median(name, 'peakMegabytes'):.0f} MB"
        )


def measure_round():
    """Run each command once, so that other load on the machine affects them equally."""
    with (
        open_sandbox() as sandbox,
        tempfile.TemporaryDirectory(prefix="opslib-bench-") as directory,
    ):
        sandbox.inject_drift()
        env = {name: value for name, value in os.environ.items() if not is_setting(name)}

        def measure_command(command, exit_code):
            result = measure_commands([command], cwd=directory, env=env | sandbox.variables)
            if result["exitCodes"] != [exit_code]:
                raise RuntimeError(f"Exit codes {result['exitCodes']}, after:\n{result['output']}")
            return result

        cell = nbformat.v4.new_code_cell("import pandas")
        python = {"language_info": {"name": "python"}}
        nbformat.write(
            nbformat.v4.new_notebook(cells=[cell], metadata=python), f"{directory}/in.ipynb"
        )
        yield BARE, measure_command(PAPERMILL, 0)
        yield "reconcile, first run", measure_command(RECONCILE, 3)
        first_run = get_latest_run(Path(directory, "runs"))
        yield "reconcile, one earlier run", measure_command(RECONCILE, 3)
        copy_to_earlier_nights(first_run)
        yield f"reconcile, {NIGHT_COUNT} earlier nights", measure_command(RECONCILE, 3)
        yield f"runs, {NIGHT_COUNT} nights", measure_command([*OPSLIB, "runs"], 0)
        yield f"runs check, {NIGHT_COUNT} nights", measure_command([*OPSLIB, "runs", "check"], 0)


if __name__ == "__main__":
    main()
