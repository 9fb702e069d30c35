"""The snapshot that opslib 0.2.0 wrote opens in this version."""

import shlex
import signal

import pandas as pd

import opslib
from tests.compatibility.released_files import V0_2_0
from tests.support.environment import get_findings
from tests.support.processes import OPSLIB, start_process

SNAPSHOT = V0_2_0.directory / "drifted.snapshot"


def test_read_rows_released_snapshot_returns_stored_rows():
    expected_rows = V0_2_0.read_json("rows-before-repair.json")
    for kind in ("projects", "notifications", "updates", "documents", "commentPeriods", "comments"):
        frame = opslib.read_rows(kind, snapshot=SNAPSHOT)

        actual = sorted(zip(frame["id"], frame["read"], strict=True))
        assert actual == sorted((row["id"], row["read"]) for row in expected_rows[kind])


def test_read_records_released_snapshot_returns_published_records():
    frame = opslib.read_records("organizations", snapshot=SNAPSHOT)

    assert dict(zip(frame["_id"], frame["city"], strict=True)) == {
        record["_id"]: record["city"]
        for record in V0_2_0.read_json("eagle-records.json")
        if record["_schemaName"] == "Organization" and "public" in record["read"]
    }


def test_sandbox_from_released_snapshot_gives_released_findings(monkeypatch):
    with start_process(OPSLIB, "sandbox", "--from", SNAPSHOT) as process:
        while (line := process.stdout.readline()).startswith("export "):
            monkeypatch.setenv(*shlex.split(line)[1].split("=", 1))
        findings = get_findings(opslib.Reconcile.run(comments=True))
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0

    path = V0_2_0.directory / "runs" / V0_2_0.reconcile_run / "findings.csv"
    expected = pd.read_csv(path, dtype=str)[["kind", "finding", "id"]]
    assert findings == set(expected.itertuples(index=False, name=None))
