"""opslib snapshot: saves both sides to one file."""

import shlex
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from opslib.cli.console import print_lines
from opslib.errors import UsageError
from opslib.extract.snapshot import save_snapshot
from opslib.extract.snapshot_file import Side
from opslib.model.kinds import KINDS
from opslib.runtime.signals import interrupt_on_sigterm


def snapshot(
    file: str, /, *, project: Annotated[str | None, Parameter(allow_repeating=False)] = None
) -> int:
    """Save Eagle's published records and the mirror's rows to a file. It contains private data.

    Parameters
    ----------
    file
        The file to create. An existing file is never replaced.
    project
        Save only this project or notification: an Eagle id or a Track id.
    """
    if not file.strip():
        raise UsageError("FILE is blank. Give the path of the file to create.")
    path = Path(file).expanduser()
    with interrupt_on_sigterm():
        counts = save_snapshot(path, project)
    return print_lines(
        *(
            f"{kind.name}: records={counts[Side.EAGLE, kind]} rows={counts[Side.DEMI, kind]}"
            for kind in KINDS.values()
        ),
        "The file contains unpublished rows and personal data, so only you can read it.",
        f"To work on a copy, run: opslib sandbox --from {shlex.quote(str(path))}",
    )
