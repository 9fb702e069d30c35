"""Finds and reads notebooks, and checks parameters against their parameters cell."""

import re
import warnings
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
lazy import nbformat

from opslib.common.limits import read_input_file
from opslib.errors import UsageError
from opslib.jobs.parameters import require_known_names
from opslib.runtime.ipython import read_assigned_values
lazy from opslib.report.notebook import Notebook, iterate_tagged_cells

# A longer number, or one with a leading zero or an exponent, is more probably an id.
_SHORT_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,8}")


def find_packaged_notebooks() -> dict[str, Path]:
    """Return the notebooks that ship with opslib, by name."""
    directory = Path(str(files("opslib.notebooks")))
    return {path.stem: path for path in sorted(directory.glob("*.ipynb"))}


def read_notebook(path: Path) -> Any:
    """Return the notebook at `path`, in the current format. Raises UsageError."""
    try:
        content = read_input_file(path)
        with warnings.catch_warnings(action="ignore"):  # about cell ids, which it then adds
            notebook = nbformat.v4.upgrade(nbformat.reads(content.decode("utf-8-sig"), 4))
        # Papermill needs no more than this of the schema.
        is_valid = all(
            isinstance(cell.source, str) and isinstance(cell.metadata, dict) and cell.cell_type
            for cell in notebook.cells
        )
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (
        ValueError,
        LookupError,
        AttributeError,
        TypeError,
        RecursionError,
        nbformat.ValidationError,
    ):
        is_valid = False
    if not is_valid:
        raise UsageError(f"{path} is not a notebook. Give an .ipynb file.")
    return notebook


def fix_cell_statuses(notebook: Notebook) -> None:
    """After an interrupt or a kernel's death, papermill marks every cell as completed."""
    states = [cell["metadata"].get("papermill", {}) for cell in notebook["cells"]]
    states = [state for state in states if "status" in state]
    started_states = [state for state in states if state.get("start_time")]
    for state in states[len(started_states) :]:
        state["status"] = "pending"
    if 0 < len(started_states) < len(states):
        started_states[-1].update(status="failed", exception=True)


def parse_notebook_parameters(
    notebook: Notebook, pairs: Iterable[tuple[str, str]]
) -> dict[str, object]:
    """Check each name against the parameters cell, and convert its value to its default's type."""
    cells = list(iterate_tagged_cells(notebook, "parameters"))
    if len(cells) > 1:
        raise UsageError(
            f'The notebook has {len(cells)} cells with the tag "parameters", and a later one would '
            "override the given values. Merge them into one."
        )
    defaults = read_assigned_values(cells[0]["source"]) if cells else {}
    parameters: dict[str, object] = {}
    for name, text in pairs:
        require_known_names([name], defaults)
        if name in parameters:
            raise UsageError(f'Parameter "{name}" is given twice. Give it once.')
        if not text.strip():
            raise UsageError(f"Invalid {name}: it is blank. Give it a value, or leave it out.")
        parameters[name] = _convert_value(name, text.strip(), defaults[name])
    return parameters


def _convert_value(name: str, text: str, default: object) -> object:
    try:
        if isinstance(default, bool | int | float | str):
            return TypeAdapter(type(default)).validate_python(text)
        if isinstance(default, list | tuple) and not text.startswith("["):
            return [item.strip() for item in text.split(",")]
        if isinstance(default, list | tuple | dict):
            return TypeAdapter(dict if isinstance(default, dict) else list).validate_json(text)
    except ValidationError as error:
        raise UsageError(f"Invalid {name}: {error.errors()[0]['msg']}.") from None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    return int(text) if _SHORT_INTEGER.fullmatch(text) else text
