"""Measure scenarios, and save each result as RESULTS/SIZE/SCENARIO.json."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness import measure_scenarios
from benchmarks.scenarios import DEFAULT_SCENARIOS, SCENARIOS, WORKLOADS
from benchmarks.targets import format_comparisons, format_summary
from opslib.runtime.logs import configure_logging

FORMAT_VERSION = 2


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "scenarios",
        nargs="*",
        metavar="SCENARIO",
        help=f"any of {', '.join(SCENARIOS)}. Default: the size's own, reusing saved baselines",
    )
    parser.add_argument("--size", choices=WORKLOADS, default="production")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument(
        "--previous",
        type=Path,
        metavar="PYTHON",
        help="also run each scenario with this interpreter, which has an earlier opslib installed",
    )
    parser.add_argument(
        "--rounds",
        type=int,
        help="run the scenarios in turn on one set of servers, this many times, and keep medians",
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.scenarios if name not in SCENARIOS]:
        parser.error(f"no such scenario: {', '.join(unknown)}")
    if arguments.previous and not arguments.scenarios:
        parser.error("--previous needs the names of scenarios that the earlier version can run")
    setups = {(SCENARIOS[name].build_rows, SCENARIOS[name].source) for name in arguments.scenarios}
    if arguments.rounds and len(setups) != 1:
        parser.error("--rounds needs the names of scenarios that have the same mirror and source")

    configure_logging()  # It also silences the SDK, which logs a traceback on close.
    results_directory = arguments.results / arguments.size
    results_directory.mkdir(parents=True, exist_ok=True)
    workload = WORKLOADS[arguments.size]
    header = {"version": FORMAT_VERSION, "workload": asdict(workload)}
    saved = {path.stem: json.loads(path.read_text()) for path in results_directory.glob("*.json")}
    results = {name: result for name, result in saved.items() if header.items() <= result.items()}
    interpreters = {"": None}
    if arguments.previous:
        interpreters["previous-"] = arguments.previous.absolute()
    names = arguments.scenarios or DEFAULT_SCENARIOS[arguments.size]
    if not arguments.scenarios:
        names = [name for name in names if not (name.startswith("baseline-") and name in results)]
    for group in [names] if arguments.rounds else [[name] for name in names]:
        for prefix, python in interpreters.items():
            scenarios = [SCENARIOS[name] for name in group]
            measured = measure_scenarios(
                scenarios, workload, rounds=arguments.rounds or 1, python=python
            )
            for name, result in zip(group, measured, strict=True):
                label = prefix + name
                results[label] = header | result
                text = json.dumps(results[label], indent=2)
                (results_directory / f"{label}.json").write_text(text + "\n")
                print(format_summary(label, results[label]), flush=True)
    print(*format_comparisons(results), sep="\n")


if __name__ == "__main__":
    main()
