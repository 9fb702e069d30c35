"""What a job needs to know about the Jupyter kernel that it may be running in."""

import ast
import os
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TextIO

LAUNCHER_STDERR_VARIABLE = "OPSLIB_LAUNCHER_STDERR"
"""The launcher sets this variable to the descriptor on which its kernel inherits its stderr."""

METADATA_KEY = "opslib"
"""The key of our metadata on a notebook and on its outputs."""

_MAGIC_LINE = re.compile(r"^[%!].*", re.MULTILINE)

_current_run_name: str | None = None


def get_shell() -> Any:
    """Return the IPython shell that runs this code, or None."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def is_in_kernel() -> bool:
    return get_shell() is not None


def is_interactive_kernel() -> bool:
    """Whether a person runs this cell. Papermill's requests do not allow input()."""
    request = getattr(get_shell(), "parent_header", None) or {}
    return bool(request.get("content", {}).get("allow_stdin"))


def get_user_variables() -> dict[str, Any]:
    """Return the notebook's global variables, or an empty dict outside a kernel."""
    return get_shell().user_ns if is_in_kernel() else {}


def suppress_traceback[E: BaseException](error: E) -> E:
    """Make a notebook display `error` as one line."""
    line = f"{type(error).__name__}: {error}".removesuffix(": ")
    error._render_traceback_ = lambda: [line]  # type: ignore[attr-defined]
    return error


def get_injected_names() -> list[str]:
    """Return the names that papermill assigned. It injects a misspelt name without an error."""
    return list(parse_assignments(_get_parameter_cells()[1]))


def get_declared_names() -> list[str]:
    """Return the names in the notebook's parameters cell, which precedes papermill's cell."""
    return list(parse_assignments(_get_parameter_cells()[0]))


def parse_assignments(source: str) -> dict[str, ast.expr]:
    """Return the value that the cell `source` assigns to each name. Invalid code assigns none."""
    try:
        nodes = list(ast.walk(ast.parse(_MAGIC_LINE.sub("", source))))
    except SyntaxError, ValueError:
        return {}
    return {
        name.id: node.value
        for node in nodes
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
        for name in ast.walk(target)
        if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)
    }


def _get_parameter_cells() -> tuple[str, str]:
    """Return the cell that ran before papermill's, and papermill's. Both are empty without one."""
    cells = get_user_variables().get("In", [])
    for index in reversed(range(1, len(cells))):
        if cells[index].startswith("# Parameters\n"):
            return cells[index - 1], cells[index]
    return "", ""


def build_orphan_check() -> Callable[[], bool]:
    """Return a test for whether the program that started this kernel has exited.

    The kernel detects that itself, but only after up to a second of further work.
    """
    parent_pid = os.environ.get("JPY_PARENT_PID")
    if not is_in_kernel() or parent_pid != str(os.getppid()):
        return bool
    return lambda: str(os.getppid()) != parent_pid


def display_view(view: object) -> None:
    """Display `view` in a notebook. Do nothing in a script."""
    if is_in_kernel():
        sys.modules["IPython"].display.display(view)


def display_run_directory(directory: Path) -> None:
    """Record in the notebook which run it is, for `opslib runs attach`."""
    if is_in_kernel():
        sys.modules["IPython"].display.display(
            {"text/plain": f"Recording this run in {directory}"},
            raw=True,
            metadata={METADATA_KEY: {"folder": str(directory)}},
        )


def get_current_run_name() -> str | None:
    """Return the name of the run that last started or ran a step in this process."""
    return _current_run_name


def set_current_run_name(name: str) -> None:
    global _current_run_name
    _current_run_name = name


@cache
def get_launcher_stderr() -> TextIO | None:
    descriptor = os.environ.pop(LAUNCHER_STDERR_VARIABLE, None)
    if descriptor is None:
        return None
    return os.fdopen(int(descriptor), "w", buffering=1, errors="backslashreplace", closefd=False)
