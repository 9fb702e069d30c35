"""On randomly altered corpora, both sources give the same records, findings and rows."""

import copy
import random
from contextlib import closing
from datetime import UTC, datetime

import pytest

from opslib import Reconcile, Repair
from opslib.common.clock import Clock
from opslib.demi.sqlite import SqliteStore
from opslib.eagle.source import open_source
from opslib.model.kinds import KINDS
from opslib.model.rows import strip_system_fields
from opslib.sandbox.corpus import generate_corpus
from opslib.sandbox.seed import build_mirror_rows, load_rows
from tests.eagle.fixtures import build_id, merge_batches
from tests.support.environment import SMALL

ODD_VALUES = {
    "read": [..., None, [], ["staff"], ["Public"], ["public"], ["public", " "], ["compliance"]],
    "isDeleted": [True, False, None, "true"],
    "status": [..., None, "", "draft", "published", "archived"],
    "active": [..., False, True, "true"],
    "publishDate": [..., None, "2020-01-01T00:00:00.000Z", "2999-01-01T00:00:00.000Z"],
    "isAnonymous": [..., None, True, False, "false"],
    "datePosted": [..., None, "", "March 1, 2025", 1485115800000],
    "internalSize": ["2048", 2048, 2048.5, None],
    "milestone": ["", "Application", build_id(1, "ee")],
    "description": ["", None, "Nisg\u0331a\u2019a \U0001f41f", 7, {}, [{}]],
    "eaoNotes": ["internal"],
    "documentSource": ["UPDATE"],
    "openHouses": [[{"read": ["staff"]}, {"read": ["public"]}, {}]],
}
PARENT_SCHEMAS = {"project": ("Project", "ProjectNotification"), "period": ("CommentPeriod",)}


def alter_records(records, seed):
    """Return a copy of `records` with odd values, moves and deletions. `...` removes a field."""
    rng, altered = random.Random(seed), copy.deepcopy(records)
    for record in rng.sample(altered, len(altered) // 4):
        field = rng.choice(["read", "read", *ODD_VALUES])
        record[field] = rng.choice(ODD_VALUES[field])
        if record[field] is ...:
            del record[field]
    for field, schemas in PARENT_SCHEMAS.items():
        parent_ids = [record["_id"] for record in records if record["_schemaName"] in schemas]
        for record in rng.sample([record for record in altered if field in record], 8):
            record[field] = rng.choice([*parent_ids, None, build_id(2, "ee")])
    return rng.sample(altered, len(altered) - 4)


def mask_generated_values(value, started_at):
    """Remove the system fields, and mask each timestamp from `started_at` until now."""
    if isinstance(value, dict):
        fields = strip_system_fields(value)
        return {name: mask_generated_values(item, started_at) for name, item in fields.items()}
    is_generated = isinstance(value, str) and started_at <= value <= datetime.now(UTC).isoformat()
    return "generated" if is_generated else value


def run_jobs(original_records, mirror_path):
    """Return the selected source's records, its findings, and the rows after a repair."""
    started_at = datetime.now(UTC).isoformat(timespec="seconds")[:19]
    with closing(open_source(Clock())) as source:
        records = {
            (name, record["_id"]): record
            for name, kind in KINDS.items()
            for record in merge_batches(source.scan_records(kind)).records
        }
    with closing(SqliteStore.create(mirror_path)) as store:
        load_rows(store, ((k.container, row) for k, row in build_mirror_rows(original_records)))
        frame = Reconcile.run(comments=True).findings
        findings = sorted(frame[["kind", "id", "finding", "action"]].itertuples(index=False))
        Repair.run(plan=Repair.run(hide_unpublished=True).result.run, live=True)
        rows = {
            (kind.container, row["id"]): mask_generated_values(row, started_at)
            for kind in KINDS.values()
            for row in store.scan_rows(kind.container)
        }
    return records, findings, rows


@pytest.mark.parametrize("seed", range(4))
def test_sources_give_same_records_findings_and_rows(serve_both, tmp_path, seed):
    original_records = generate_corpus(SMALL, seed)
    outputs = {}
    for name, variables in serve_both(alter_records(original_records, seed)).items():
        mirror_path = tmp_path / f"{name}.sqlite"
        variables["COSMOS_ENDPOINT"] = f"sqlite:///{mirror_path}"
        with pytest.MonkeyPatch.context() as patch:
            for variable, value in variables.items():
                patch.setenv(variable, value)
            outputs[name] = run_jobs(original_records, mirror_path)

    for api_output, mongo_output in zip(outputs["api"], outputs["mongodb"], strict=True):
        assert mongo_output == api_output
    _, findings, rows = outputs["mongodb"]
    assert len({finding.finding for finding in findings}) >= 4
    assert any(
        rows.get((kind.container, row["id"]), row)["read"] != row["read"]
        for kind, row in build_mirror_rows(original_records)
    )
