"""Copies the files that a release of opslib wrote into a test's working directory."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

NOTIFICATION_ID = "66a5a020ab0000000000000c"
"""Its documents, period and comments are stored under a Track project in each drifted mirror."""

_PLACEHOLDERS = {
    "EAGLE_API_BASE": "http://127.0.0.1:1/api/public",
    "COSMOS_ENDPOINT": "sqlite:////srv/opslib/mirror.sqlite",
    "DEMI_API_BASE": "http://127.0.0.1:2",
    "MONGODB_URI": "mongodb://127.0.0.1:3/epic",
}


@dataclass(frozen=True, kw_only=True)
class Release:
    """The fixtures of one version. The README in `directory` says how each was written."""

    version: str
    reconcile_run: str
    dry_run: str | None = None
    repair_run: str
    hidden_document_id: str
    """`reconcile_run` reports it as a leak, and `repair_run` hides it."""
    ids_skipped_by_undo: frozenset[str] = frozenset()
    """The rows of `repair_run` that a safety rule keeps an undo from restoring."""

    @property
    def directory(self):
        return Path(__file__).parent / f"v{self.version.replace('.', '_')}"

    def read_json(self, name):
        return json.loads((self.directory / name).read_text("utf-8"))

    def list_notebooks(self):
        return sorted(self.directory.glob("notebooks/*.ipynb"))

    def copy_file(self, name):
        """Copy one file, with the test's addresses for the placeholders. Return its path."""
        content = (self.directory / name).read_bytes()
        for variable, placeholder in _PLACEHOLDERS.items():
            if address := os.environ.get(variable):
                content = content.replace(f'"{placeholder}"'.encode(), f'"{address}"'.encode())
        path = Path(name).absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    def copy_run(self, run_name):
        """Copy a run directory. Its times are moved to 2025, so that it precedes every new run."""
        new_digests = {}
        for source in (self.directory / "runs" / run_name).iterdir():
            path = self.copy_file(source.relative_to(self.directory))
            if path.name in ("result.json", "open-findings.json"):
                path.write_bytes(path.read_bytes().replace(b'"2027-01-', b'"2025-01-'))
            new_digests[compute_digest(source)] = compute_digest(path)
        directory = Path("runs", run_name).absolute()
        if (manifest := directory / "manifest.json").exists():
            text = manifest.read_text()
            for released_digest, new_digest in new_digests.items():
                text = text.replace(released_digest, new_digest)
            manifest.write_text(text)
        return directory

    def copy_runs(self):
        """Copy every run directory, and return their names, the oldest first."""
        run_names = sorted(path.name for path in self.directory.glob("runs/*/"))
        return [self.copy_run(run_name).name for run_name in run_names]


def compute_digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


V0_1_0 = Release(
    version="0.1.0",
    reconcile_run="20270106T234750Z-reconcile-83e68d",
    repair_run="20270106T234753Z-repair-413172",
    hidden_document_id="639de233ab00000000000015",
)
V0_2_0 = Release(
    version="0.2.0",
    reconcile_run="20270108T121901Z-reconcile-c0d6aa",
    dry_run="20270108T121905Z-repair-57ef8a",
    repair_run="20270108T121909Z-repair-a53883",
    hidden_document_id="5919858eab00000000000013",
    # A document under a private project, and a created Update, which has a notify claim.
    ids_skipped_by_undo=frozenset({"639de233ab00000000000015", "6217c0e0cd00000000000026"}),
)
RELEASES = (V0_1_0, V0_2_0)
