"""Reads what a run printed and saved, as an operator's script would."""

import csv
import json
import re
import shlex
from pathlib import Path

from tests.support.in_process import run_cli_in_process


class RunOutput:
    """One run's directory. `process` is the command that started it, if one did."""

    def __init__(self, path, process=None):
        self.path, self.process = Path(path), process
        self.name = self.path.name
        self.result = json.loads(self.read_text("result.json"))
        self.verdict = self.result["verdict"]

    def read_text(self, file_name):
        return (self.path / file_name).read_text(encoding="utf-8-sig")

    def read_csv(self, file_name):
        return list(csv.DictReader(self.read_text(file_name).splitlines(keepends=True)))


def run_command(*arguments):
    """Run an opslib command in this process. Its last line names the run's directory."""
    process = run_cli_in_process(*arguments)
    assert process.stdout, process.stderr
    return RunOutput(process.stdout.splitlines()[-1], process)


def list_next_commands(stdout):
    """Return the arguments of each opslib command that is printed under "Next:"."""
    return [shlex.split(line) for line in re.findall(r"^Next: .*\n  opslib (.*)", stdout, re.M)]
