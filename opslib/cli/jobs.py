"""The commands that start a run. A job's flags are the fields of its parameter model."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, cast

from cyclopts import Parameter
from pydantic import Field, create_model

from opslib.cli.console import print_error, print_lines, write_stderr, write_stdout
from opslib.cli.findings_json import format_findings_json
from opslib.errors import OpsError, UsageError
from opslib.jobs.backfill.parameters import BackfillParameters
from opslib.jobs.doctor.parameters import DoctorParameters
from opslib.jobs.investigate.parameters import InvestigateParameters
from opslib.jobs.parameters import Parameters
from opslib.jobs.reconcile.parameters import ReconcileParameters
from opslib.jobs.repair.parameters import RepairParameters
from opslib.jobs.repush.parameters import RepushParameters
from opslib.jobs.undo.parameters import UndoParameters
from opslib.launch import format_summary, launch_job, launch_notebook
from opslib.launch.launcher import UnsavedResultError
from opslib.launch.notebook_files import find_packaged_notebooks
from opslib.redaction import sanitize_exception
from opslib.runs.directory import RunDirectory
from opslib.runs.webhook import post_message
from opslib.runtime.attendance import is_operator_present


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
    JobCommand("undo", UndoParameters, "Roll back a live backfill or repair."),
    JobCommand(
        "investigate",
        InvestigateParameters,
        "Explain one record, its ancestors and its descendants.",
    ),
    JobCommand("doctor", DoctorParameters, "Check the settings, the systems and our rules."),
)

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
)
_DRY_RUN_FIELD = Annotated[bool, Field(description="The default: write nothing.")]
_JSON_FIELD = Annotated[
    bool,
    Field(description="Print {container: {finding: [ids]}} on stdout, and the summary on stderr."),
    Parameter(name="--json"),
]


def build_command(job: JobCommand) -> Callable[..., int]:
    """Return the command for `job`. Cyclopts flattens the parameter model into its flags."""
    model = _build_command_model(job)
    flattened = Parameter(name="*", negative=(), show_default=False)

    def run_command(parameters: Annotated[model, flattened] = None) -> int:  # type: ignore[valid-type]
        return _run_job(job, parameters or model.validate_values({}))

    if any(field.is_required() for field in model.model_fields.values()):
        run_command.__defaults__ = None
    run_command.__doc__ = job.help
    return run_command


def _build_command_model(job: JobCommand) -> type[Parameters]:
    """Return a subclass of the job's model with the flags that only the command line has."""
    extra_fields: dict[str, Any] = {}
    if "live" in job.model.model_fields:
        extra_fields["dry_run"] = (_DRY_RUN_FIELD, False)
    if job.has_json:
        extra_fields["as_json"] = (_JSON_FIELD, False)
    model: Any = create_model(job.model.__name__, __base__=job.model, **extra_fields)
    fields = model.model_fields
    for name, field in list(fields.items()):
        is_positional = field.is_required() or name == "run_id"
        if not is_positional:  # cyclopts accepts no positional field after a keyword-only one
            fields[name] = fields.pop(name)
        field.kw_only = not is_positional
        field.description = " ".join((field.description or "").split())
        if field.annotation is not bool and not is_positional:
            has_default = field.default is not None
            flag = Parameter(metavar=_METAVARS.get(name, "VALUE"), show_default=has_default)
            field.metadata = [*field.metadata, flag]
    return cast(type[Parameters], model)


def _run_job(job: JobCommand, parameters: Parameters) -> int:
    values = parameters.model_dump(mode="json", exclude_unset=True)
    as_json = values.pop("as_json", False)
    if values.pop("dry_run", False) and values.get("live"):
        raise UsageError("--dry-run and --live contradict each other. Give one of them.")
    for name, value in values.items():
        # Cyclopts reads "none" and "null" as None, which would mean "no filter".
        if value is None or (isinstance(value, str) and not value.strip()):
            raise UsageError(f"--{name.replace('_', '-')} needs a value.")
    validated = job.model.validate_values(values)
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
        Its path, or the name of one that ships with opslib, such as takedown.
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
        is_printed = write_stdout(format_findings_json(directory) if as_json else summary)
        write_stderr(summary if as_json else "")
    except (OpsError, OSError) as error:
        print_error(sanitize_exception(error))
        is_printed = False
    if not is_printed and result.exit_code == 0:  # any other run has posted its alert
        if not is_operator_present():
            post_message(f"opslib could not print the result of run {result.run} (exit 1).")
        return 1
    return result.exit_code
