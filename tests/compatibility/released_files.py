"""Copies the files that opslib 0.1.0 wrote into a test's working directory."""

import json
import os
from pathlib import Path

RELEASED = Path(__file__).parent / "v0_1_0"
RECONCILE_RUN = "20270106T234750Z-reconcile-83e68d"
REPAIR_RUN = "20270106T234753Z-repair-413172"
NOTIFICATION_ID = "66a5a020ab0000000000000c"
"""Its documents, period and comments are stored under a Track project in the drifted mirror."""

_PLACEHOLDERS = {
    "EAGLE_API_BASE": "http://127.0.0.1:1/api/public",
    "COSMOS_ENDPOINT": "sqlite:////srv/opslib/mirror.sqlite",
    "DEMI_API_BASE": "http://127.0.0.1:2",
    "MONGODB_URI": "mongodb://127.0.0.1:3/epic",
}


def read_released_json(name):
    return json.loads((RELEASED / name).read_text("utf-8"))


def copy_released_file(name):
    """Copy one file, with the test's addresses in place of the placeholders. Return its path."""
    content = (RELEASED / name).read_bytes()
    for variable, placeholder in _PLACEHOLDERS.items():
        if address := os.environ.get(variable):
            content = content.replace(f'"{placeholder}"'.encode(), f'"{address}"'.encode())
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def copy_released_run(run_name):
    """Copy a run directory. Its times are moved to 2025, so that it precedes every new run."""
    for source in (RELEASED / "runs" / run_name).iterdir():
        path = copy_released_file(source.relative_to(RELEASED))
        if path.name in ("result.json", "open-findings.json"):
            path.write_bytes(path.read_bytes().replace(b'"2027-01-06', b'"2025-01-06'))
    return Path("runs", run_name).absolute()
