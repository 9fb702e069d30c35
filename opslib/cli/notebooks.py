"""opslib notebooks: copies the notebooks out of the package."""

import json
import shlex
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from opslib.cli.console import print_lines
from opslib.errors import UsageError
from opslib.launch.notebooks import find_packaged_notebooks


def copy_notebooks(
    directory: str, /, *, replace: Annotated[bool, Parameter(negative=())] = False
) -> int:
    """Copy the notebooks into a directory, for JupyterLab or papermill.

    Parameters
    ----------
    directory
        The output directory. It is created if it does not exist.
    replace
        Replace each copy that differs from this version's, and keep it as NAME.backup-N.ipynb.
    """
    if not directory.strip():
        raise UsageError("DIRECTORY is blank. Give . for the working directory.")
    output_directory = Path(directory).expanduser()
    lines, has_outdated_copy = [], False
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        for source in find_packaged_notebooks().values():
            target = output_directory / source.name
            if not target.exists():
                status = _copy_notebook(source, target)
            elif _read_cell_sources(target) == _read_cell_sources(source):
                status = "up to date"
            elif replace:
                backup = target.rename(_select_backup_path(target))
                status = f"{_copy_notebook(source, target)}; the old one is {backup.name}"
            else:
                status, has_outdated_copy = "kept, but it differs from this version's", True
            lines.append(f"{target}: {status}")
    except OSError as error:
        path = error.filename or output_directory
        raise UsageError(f"Cannot write to {path}: {error.strerror}.") from None
    if has_outdated_copy:
        command = shlex.join(["opslib", "notebooks", directory, "--replace"])
        lines.append(f"To replace those that differ, and keep a backup of each: {command}")
    return print_lines(*lines)


def _copy_notebook(source: Path, target: Path) -> str:
    with target.open("xb") as file:
        file.write(source.read_bytes())
    return "copied"


def _read_cell_sources(path: Path) -> list[str] | None:
    """Return the text of each cell, so that saved outputs do not make a copy outdated."""
    with suppress(ValueError, LookupError, TypeError):
        return ["".join(cell["source"]) for cell in json.loads(path.read_bytes())["cells"]]
    return None


def _select_backup_path(path: Path) -> Path:
    candidates = (path.with_stem(f"{path.stem}.backup-{number}") for number in count(1))
    return next(candidate for candidate in candidates if not candidate.exists())
