"""What a job needs to know about the Jupyter kernel that it may be running in."""

import ast
import os
import sys
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, TextIO

lazy from IPython.core.inputtransformer2 import TransformerManager
lazy from papermill.translators import translate_parameters

LAUNCHER_STDERR_VARIABLE = "OPSLIB_LAUNCHER_STDERR"
"""The launcher sets this variable to the descriptor on which its kernel inherits its stderr."""

METADATA_KEY = "opslib"
"""The key of our metadata on a notebook and on its outputs."""
_JSON_TYPES = (str, int, float, list, dict, type(None))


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


def read_assigned_values(source: str) -> dict[str, object]:
    """Return each name that the cell `source` assigns, with its value if that is a literal.

    Any other value is None. Papermill's own inspection skips a line with a second `=`, such as a
    URL or a base64 key.
    """
    values: dict[str, object] = {}
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(TransformerManager().transform_cell(source))):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                values.setdefault(node.id, None)
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                    with suppress(ValueError, TypeError):
                        values[name] = ast.literal_eval(value) if value else None
    return values


def find_injected_names() -> tuple[list[str], list[str]]:
    """Return the names that plain papermill injected, and those that the cell before declares.

    Papermill injects a misspelt name without an error. Its cell is the one that it would
    generate from the values that the cell assigns. The launcher checks the names itself.
    """
    if not is_in_kernel() or is_interactive_kernel() or get_launcher_stderr():
        return [], []
    variables = get_user_variables()
    for previous_source, source in pairwise(variables.get("In", [])):
        values = {
            name: variables.get(name) if value is None else value
            for name, value in read_assigned_values(source).items()
        }
        declared_names = list(read_assigned_values(previous_source))
        is_literal = all(isinstance(value, _JSON_TYPES) for value in values.values())
        if values and declared_names and is_literal:
            generated_source = translate_parameters(None, "python", values)
            if generated_source.strip() == source.strip():
                return list(values), declared_names
    return [], []


def is_orphaned() -> bool:
    """Return whether the program that started this kernel has exited.

    The kernel detects that itself, but only after up to a second of further work.
    """
    return _get_parent_pid() not in (None, os.getppid())


@cache
def _get_parent_pid() -> int | None:
    is_direct_child = os.environ.get("JPY_PARENT_PID") == str(os.getppid())
    return os.getppid() if is_in_kernel() and is_direct_child else None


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


def is_interactive() -> bool:
    """Return True in an interactive notebook, or if the run's stderr is a terminal."""
    if is_interactive_kernel():
        return True
    # A kernel's sys.stderr reports isatty() as False, but fileno() is the inherited descriptor.
    with suppress(OSError, ValueError, AttributeError):
        return os.isatty((get_launcher_stderr() or sys.stderr).fileno())
    return False
