"""Times the commands that read a year of stored runs: python -m benchmarks.stored_runs"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from opslib.report.index import write_index
from opslib.runs.manifest import write_manifest
from opslib.runs.tables import FindingRow
from tests.support.stored_runs import create_stored_run

RUN_COUNT = 365
FINDING_COUNT = 2000
OTHER_FILE_BYTES = 1_000_000
"""The size of a run's report and notebook together."""


def create_runs() -> None:
    for day in range(RUN_COUNT):
        findings = [
            FindingRow(f"{number:024x}", "documents", "staleContent", f"Appendix {number}: " * 5)
            for number in range(day, day + FINDING_COUNT)
        ]
        directory, _ = create_stored_run(hours_ago=24 * day, lines=findings, has_manifest=True)
        directory.report_file.write_bytes(os.urandom(OTHER_FILE_BYTES))
        write_manifest(directory)


def measure_command(*arguments: str) -> float:
    """Return the CPU seconds of an opslib command, including the start of the interpreter."""
    start = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "opslib", *arguments], check=True, capture_output=True)
    end = resource.getrusage(resource.RUSAGE_CHILDREN)
    return end.ru_utime + end.ru_stime - start.ru_utime - start.ru_stime


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        os.environ["OPSLIB_RUNS"] = root
        create_runs()
        commands = [
            ["--version"],
            ["runs"],
            ["runs", "history", f"{1000:024x}"],
            ["runs", "verify"],
        ]
        for arguments in commands:
            print(f"opslib {' '.join(arguments)}: {measure_command(*arguments):.2f} CPU s")
        start = time.process_time()
        write_index(Path(root))
        print(f"index.html: {time.process_time() - start:.2f} CPU s")


if __name__ == "__main__":
    main()
