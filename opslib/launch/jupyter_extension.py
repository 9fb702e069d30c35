"""A Jupyter Server extension that opens the files of a run as read-only.

Starting a kernel changes a notebook's metadata, which JupyterLab then autosaves. The file's mode
prevents that, but not for root, on a mount without modes, or in a run that has no manifest.
"""

from pathlib import Path
from typing import Any

from opslib.runs.directory import RunDirectory


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server_app: Any) -> None:
    manager = server_app.contents_manager
    has_write_access = manager.is_writable

    def is_writable(path: str) -> bool:
        directory = RunDirectory(Path(manager.root_dir, path.strip("/")).resolve().parent)
        return has_write_access(path) and not directory.has_run_files

    manager.is_writable = is_writable
