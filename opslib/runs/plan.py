"""plan.jsonl: a header line, then one line per planned change. It contains no field value."""

from io import BytesIO

from pydantic import TypeAdapter, ValidationError

from opslib.common.limits import read_input_file
from opslib.errors import UsageError
from opslib.model.plan import Plan, PlanHeader, PlannedChange
from opslib.runs.directory import RunDirectory
from opslib.runs.files import open_atomic
from opslib.runs.manifest import require_unaltered

MAX_PLAN_BYTES = 1_000_000_000
"""About three million changes."""

_CHANGE_ADAPTER = TypeAdapter(PlannedChange)


def write_plan(directory: RunDirectory, plan: Plan) -> None:
    with open_atomic(directory.plan_file) as file:
        print(plan.header.model_dump_json(), file=file)
        for change in plan.changes:
            print(_CHANGE_ADAPTER.dump_json(change, by_alias=True).decode(), file=file)


def read_plan(directory: RunDirectory) -> Plan:
    """Raise UsageError if the run has no plan, or if the file is corrupt or was altered."""
    path = directory.plan_file
    require_unaltered(directory, path)
    if not path.is_file():
        raise UsageError(
            f"Run {directory.path.name} has no {path.name}. A dry run of repair or backfill saves "
            f'one. To plan from its findings, run "opslib repair --from-run {directory.path.name}".'
        )
    lines = BytesIO(read_input_file(path, max_bytes=MAX_PLAN_BYTES))
    try:
        header = PlanHeader.model_validate_json(lines.readline())
        changes = list(map(_CHANGE_ADAPTER.validate_json, lines))
    except ValidationError:
        raise UsageError(f"{path} is corrupt, or a later opslib wrote it.") from None
    if len(changes) != header.change_count:
        raise UsageError(
            f"{path} has {len(changes):,} changes, but its header states {header.change_count:,}."
        )
    return Plan(header, changes)
