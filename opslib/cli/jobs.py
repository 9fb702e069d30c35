"""The commands that start a run. A job's flags are the fields of its parameter model."""

import inspect
import json
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from cyclopts import Parameter
from pydantic.fields import FieldInfo

from opslib.cli.console import format_summary, print_error, print_lines, write_stderr, write_stdout
from opslib.common.redaction import sanitize_exception
from opslib.errors import OpsError, UsageError
from opslib.jobs.parameters import (
    BackfillParameters,
    DoctorParameters,
    InvestigateParameters,
    Parameters,
    ReconcileParameters,
    RepairParameters,
    RepushParameters,
    TakedownParameters,
    UndoParameters,
)
from opslib.launch.launcher import UnsavedResultError, launch_job, launch_notebook
from opslib.launch.notebooks import find_packaged_notebooks
from opslib.model.findings import TAKEDOWN_FINDINGS, Finding
from opslib.model.kinds import KINDS
from opslib.report.record import send_alert
from opslib.runs.directory import RunDirectory
from opslib.runs.tables import iterate_findings
lazy from opslib.cli import runs

_METAVARS = frozendict(
    only="A,B",
    since="DATE",
    state="PATH",
    ids_file="PATH",
    id="ID",
    project="ID",
    kind="KIND",
    from_run="RUN",
    plan="RUN",
    reason="TEXT",
    ticket="TEXT",
    wait="DURATION",
)


class JobCommand(NamedTuple):
    name: str
    model: type[Parameters]
    help: str
    has_json: bool = False


JOBS = (
    JobCommand("backfill", BackfillParameters, "Copy what Eagle publishes to the mirror."),
    JobCommand("reconcile", ReconcileParameters, "Report drift. Writes nothing.", True),
    JobCommand("repair", RepairParameters, "Repair drift, parents first, and verify the result."),
    JobCommand("repush", RepushParameters, "Send records from MongoDB to DEMI's push routes."),
    JobCommand("takedown", TakedownParameters, "Hide one record, and prove that it is hidden."),
    JobCommand("undo", UndoParameters, "Roll back a live backfill, repair or takedown."),
    JobCommand(
        "investigate",
        InvestigateParameters,
        "Explain one record, its ancestors and its descendants.",
    ),
    JobCommand("doctor", DoctorParameters, "Check the settings, the systems and our rules."),
)


def build_command(job: JobCommand) -> Callable[..., int]:
    """Return the command for `job`. Cyclopts passes each flag as text, and the model parses it."""
    flags = [_build_flag(name, field) for name, field in job.model.model_fields.items()]
    if "live" in job.model.model_fields:
        flags.append(_build_switch("dry_run", "The default: write nothing."))
    if job.has_json:
        description = "Print {container: {finding: [ids]}} on stdout, and the summary on stderr."
        flags.append(_build_switch("json", description))
    signature = inspect.Signature(sorted(flags, key=attrgetter("kind")), return_annotation=int)

    def run_command(*args: object, **kwargs: object) -> int:
        return _run_job(job, signature.bind(*args, **kwargs).arguments)

    run_command.__signature__ = signature  # type: ignore[attr-defined]
    run_command.__annotations__ = {flag.name: flag.annotation for flag in flags}
    run_command.__doc__ = job.help
    return run_command


def _build_flag(name: str, field: FieldInfo) -> inspect.Parameter:
    description = " ".join((field.description or "").split())
    if field.annotation is bool:
        return _build_switch(name, description)
    is_positional = field.is_required() or name == "run_id"
    value_type = list[str] if name == "id" and not is_positional else str
    default = None if field.default is None else str(field.default)
    options = Parameter(
        help=description,
        negative=(),
        json_list=False,
        metavar=_METAVARS.get(name, "VALUE"),
        show_default=field.default is not None and not field.is_required(),
    )
    return inspect.Parameter(
        name,
        inspect.Parameter.POSITIONAL_OR_KEYWORD
        if is_positional
        else inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if field.is_required() else default,
        annotation=Annotated[value_type | None, options],
    )


def _build_switch(name: str, description: str) -> inspect.Parameter:
    annotation = Annotated[bool, Parameter(help=description, negative=(), show_default=False)]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=False, annotation=annotation
    )


def _run_job(job: JobCommand, values: dict[str, Any]) -> int:
    as_json = values.pop("json", False)
    if values.pop("dry_run", False) and values.get("live"):
        raise UsageError("--dry-run and --live contradict each other. Give one of them.")
    for name, value in values.items():
        if isinstance(value, str) and not value.strip():  # an unset shell variable
            raise UsageError(f"--{name.replace('_', '-')} needs a value.")
    validated = job.model.validate_values(values)
    if job.name == "undo" and not values.get("run_id"):
        return runs.list_undoable_runs()
    return _report_run(lambda: launch_job(job.name, validated), as_json=as_json)


def run_notebook(
    notebook: str,
    /,
    *,
    parameters: Annotated[
        list[tuple[str, str]] | None,
        Parameter(name=("--parameter", "-p"), negative=(), json_list=False, metavar="NAME VALUE"),
    ] = None,
) -> int:
    """Run a notebook of your own, and exit with the most severe exit code of its jobs.

    Parameters
    ----------
    notebook
        Its path, or the name of one that ships with opslib, such as reconcile.
    parameters
        A value for a name in its parameters cell. Repeat the flag for each name.
    """
    path = Path(notebook.strip()).expanduser()
    if not path.is_file():
        path = find_packaged_notebooks().get(notebook.strip(), path)
    return _report_run(lambda: launch_notebook(path, parameters or []))


def _report_run(launch: Callable[[], RunDirectory], *, as_json: bool = False) -> int:
    """Call `launch`, print how the run ended, and return its exit code."""
    try:
        directory = launch()
    except UnsavedResultError as error:
        print_lines(*([] if as_json else error.result.summary))
        print_error(error)
        return error.exit_code
    result = directory.read_result()
    try:
        summary = format_summary(directory, result) + "\n"
        is_printed = write_stdout(_format_findings_json(directory) if as_json else summary)
        write_stderr(summary if as_json else "")
    except (OpsError, OSError) as error:
        print_error(sanitize_exception(error))
        is_printed = False
    if not is_printed and result.exit_code == 0:  # any other run has posted its alert
        send_alert(f"opslib could not print the result of run {result.run} (exit 1).")
        return 1
    return result.exit_code


def _format_findings_json(directory: RunDirectory) -> str:
    """Return `{container: {finding: [ids]}}`, or "" if the run stopped before it had findings.

    An empty list says that there is none. So a container that was not read in full has no empty
    list, and names those kinds under `incomplete`.
    """
    if not directory.findings_file.is_file():
        return ""
    containers: dict[str, dict[str, list[str]]] = {}
    coverage = directory.read_result().coverage
    for kind in (kind for kind, state in coverage.items() if state == "swept"):
        containers[KINDS[kind].container] = {
            name: [] for name in Finding if name not in TAKEDOWN_FINDINGS
        }
    for kind in (kind for kind, state in coverage.items() if state == "incomplete"):
        incomplete_kinds = containers.get(KINDS[kind].container, {}).get("incomplete", [])
        containers[KINDS[kind].container] = {"incomplete": [*incomplete_kinds, kind]}
    keys = ((row.kind, row.finding, row.id) for row in iterate_findings(directory.findings_file))
    for kind, finding, row_id in dict.fromkeys(keys):
        containers.setdefault(KINDS[kind].container, {}).setdefault(finding, []).append(row_id)
    return json.dumps(containers) + "\n"
