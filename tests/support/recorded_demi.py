"""The rows that DEMI's own code left for invented records, as a sequence of mirror states."""

import json
from dataclasses import dataclass
from pathlib import Path

from opslib.model.kinds import CONTAINERS
from opslib.model.rows import strip_system_fields

RECORDING = json.loads(
    (Path(__file__).parents[1] / "fixtures" / "demi-recorded-cases.json").read_bytes()
)


@dataclass(frozen=True)
class RecordedStep:
    name: str
    """The case's name and the step's index."""
    action: dict
    at: str | None
    response: dict | None
    rows_before: dict
    rows_after: dict
    """By container, partition and id."""
    records: dict
    """By id: the records that Eagle must have to have sent the pushes so far."""


def get_address(container, row):
    return container, row[CONTAINERS[container]], row["id"]


def index_rows(rows_by_container):
    return {
        get_address(container, row): row
        for container, rows in rows_by_container.items()
        for row in rows
    }


def read_stored_rows(store):
    """Return the rows in `store` as the recording has them: by address, without system fields."""
    return index_rows(
        {name: map(strip_system_fields, store.scan_rows(name)) for name in CONTAINERS}
    )


def _apply_step(rows, step):
    action = step["action"]
    removed = [(r["container"], r["partitionKey"], r["id"]) for r in step.get("rowsRemoved", ())]
    changed = index_rows(step.get("rowsAfter", {}))
    for address, row in rows.items():
        if (address[0], address[2]) == (action.get("container"), action.get("id")):
            if action["type"] == "directDelete":
                removed.append(address)
            else:
                changed[address] = row | action["set"]
    return {address: row for address, row in (rows | changed).items() if address not in removed}


def _generate_write_steps(case):
    rows = index_rows(case["rowsBefore"])
    records = {record["_id"]: record for record in case["eagleRecords"]}
    for index, step in enumerate(case["steps"]):
        action, response = step["action"], step.get("response")
        if action["type"] == "push" and response["body"].get("ignored") != "stale":
            records = records | {action["body"]["doc"]["_id"]: action["body"]["doc"]}
        name, rows_before, rows = f"{case['name']}-{index}", rows, _apply_step(rows, step)
        yield RecordedStep(name, action, step.get("at"), response, rows_before, rows, records)


def _generate_read_phases(reads):
    rows = index_rows(reads["rows"])
    records = {record["_id"]: record for record in reads["eagleRecords"]}
    for phase in reads["phases"]:
        rows_before = rows
        for action in phase["actions"]:
            rows = _apply_step(rows, {"action": action})
        yield RecordedStep(f"reads-{phase['name']}", {}, None, None, rows_before, rows, records)


WRITE_STEPS = [step for case in RECORDING["writes"] for step in _generate_write_steps(case)]
READ_PHASES = list(_generate_read_phases(RECORDING["reads"]))
