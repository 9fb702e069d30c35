"""Runs each page's `sh` and `python` blocks, in order, against a sandbox of its own.

A command must exit 0, unless its comment states another code: `# exits 3`. In a command,
`$RUN` is the name of the newest run. Python blocks and plain opslib commands run in this process,
and any other line runs in a shell.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from opslib.model.kinds import KINDS, PROJECTS
from opslib.runs.directory import get_runs_root
from opslib.runs.listing import list_stored_runs
from opslib.sandbox.environment import open_sandbox
from tests.support.in_process import run_cli_in_process
from tests.support.processes import run_command
from tests.support.servers.tools import find_program

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
PLAIN_COMMAND = re.compile(
    r"""(?P<assignments>(\w+=[\w-]+ )*)opslib(?P<arguments>([\w ".,:/=-]|\$RUN)*)( #.*)?"""
)


def run_python_block(source):
    exec(source, {"__name__": "__main__"})
    return subprocess.CompletedProcess(source, 0)


def run_shell_line(line):
    if match := PLAIN_COMMAND.fullmatch(line):
        variables = dict(word.split("=", 1) for word in shlex.split(match["assignments"]))
        arguments = shlex.split(os.path.expandvars(match["arguments"]))
        return run_cli_in_process(*arguments, **variables)
    return run_command(["sh", "-c"], line)


def iterate_commands(page):
    """Yield each command's runner, its source and its expected exit code."""
    for block in MarkdownIt().parse(page.read_text(encoding="utf-8")):
        if block.info == "python":
            yield run_python_block, block.content, 0
        elif block.info == "sh":
            for line in filter(None, block.content.splitlines()):
                stated = re.search(r"# exits (\d)$", line)
                yield run_shell_line, line, int(stated[1]) if stated else 0


@pytest.mark.parametrize(
    "page", [p for p in PAGES if any(iterate_commands(p))], ids=lambda p: p.stem
)
def test_page_commands_exit_with_stated_codes(page, monkeypatch):
    directories = (Path(sys.executable).parent, find_program("mongod").parent, os.environ["PATH"])
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, directories)))
    monkeypatch.setattr("getpass.getpass", lambda prompt: "Commenter 15")
    is_cutover = page.stem == "cutover"
    with open_sandbox(seeded=[PROJECTS] if is_cutover else KINDS.values()) as sandbox:
        if not is_cutover:
            sandbox.inject_drift()
        if any(re.search("repush|mongodb", source) for _, source, _ in iterate_commands(page)):
            sandbox.start_mongodb()
        with sandbox.patch_environment():
            for run_source, source, expected_code in iterate_commands(page):
                newest_runs = list_stored_runs(get_runs_root())[:1]
                monkeypatch.setenv("RUN", "".join(run.result.run for run in newest_runs))
                completed = run_source(source)
                assert completed.returncode == expected_code, (
                    f"{source}\n{completed.stdout}{completed.stderr}"
                )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page_links_resolve(page):
    for target, anchor in re.findall(r"\]\(([^)#:]+)(?:#([^)]+))?\)", page.read_text("utf-8")):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


@pytest.mark.parametrize("page", PAGES[2:], ids=lambda page: page.stem)
def test_page_source_paths_exist(page):
    paths = re.findall(r"`((?:\w+/)+\w+\.py)`", page.read_text("utf-8"))
    roots = (ROOT, ROOT / "opslib", ROOT / "tests")
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in PAGES[2:] if f"({page.relative_to(ROOT)})" not in readme] == []
