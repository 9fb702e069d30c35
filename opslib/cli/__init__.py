"""The opslib command."""

import sys
from collections.abc import Sequence
from importlib.metadata import version

from cyclopts import App, CycloptsError, UnusedCliTokensError

from opslib.cli import jobs, runs
from opslib.cli.console import prepare_streams, print_error, write_stdout
from opslib.cli.notebooks import copy_notebooks
from opslib.common.redaction import sanitize_exception
from opslib.errors import OpsError, UsageError
from opslib.report.record import send_alert
from opslib.runs.alerts import format_startup_alert
from opslib.runtime.logs import configure_logging

_UNSCHEDULED_COMMANDS = ("demo", "investigate", "notebooks", "runs", "sandbox")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code."""
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    prepare_streams()
    configure_logging()
    try:
        return _run_command(arguments)
    except KeyboardInterrupt:
        error = OpsError("Interrupted.")
    except Exception as raised_error:
        error = sanitize_exception(raised_error)
    print_error(error)
    # A command that has posted its own alert returns an exit code, and does not raise.
    if name := _get_scheduled_command(arguments):
        send_alert(format_startup_alert(name, error.exit_code))
    return error.exit_code


def _create_app() -> App:
    app = App(
        name="opslib",
        help="Runbooks for the DEMI mirror of eagle-api. Nothing is written without --live.",
        help_format="plaintext",
        help_epilogue=(
            "Exit codes: 0 clean, 1 failed, 2 bad arguments or settings, 3 needs attention."
        ),
        version=lambda: version("opslib"),
        result_action="return_value",
    )
    for index, job in enumerate(jobs.JOBS):
        command = jobs.build_command(job)
        app.command(command, name=job.name, group="Jobs", sort_key=index, version_flags=[])
    app.command(jobs.run_notebook, name="run")
    app.command(runs.app)
    app.command(copy_notebooks, name="notebooks")
    app.command("opslib.cli.snapshot:snapshot", name="snapshot", help="Save both sides to a file.")
    app.command("opslib.cli.sandbox:demo", name="demo", help="See the jobs work on a sandbox.")
    app.command("opslib.cli.sandbox:sandbox", name="sandbox", help="Keep a sandbox running.")
    return app


def _run_command(arguments: list[str]) -> int:
    if arguments[:1] == ["reconcile"] and "--store" in arguments:
        raise UsageError(
            "opslib reconcile has no --store: storing the drift counts stays with DEMI's own "
            "timer. Remove the flag."
        )
    try:
        command, bound, _ = _create_app().parse_args(
            arguments, print_error=False, exit_on_error=False
        )
    except CycloptsError as error:
        raise UsageError(_format_parse_error(error)) from None
    exit_code = int(command(*bound.args, **bound.kwargs) or 0)
    is_flushed = write_stdout("")
    return exit_code or (0 if is_flushed else 1)


def _format_parse_error(error: CycloptsError) -> str:
    error.verbose = False
    message = str(error)
    if isinstance(error, UnusedCliTokensError) and error.unused_tokens:
        message = f'Unexpected argument "{error.unused_tokens[0]}".'
    return f'{message} See "{" ".join(["opslib", *(error.command_chain or ()), "--help"])}".'


def _get_scheduled_command(arguments: list[str]) -> str | None:
    """Return the command's name for an alert, or None if no scheduler would run it."""
    if arguments[:2] == ["runs", "check"]:
        return "runs check"
    if not arguments or arguments[0] in _UNSCHEDULED_COMMANDS or "--help" in arguments:
        return None
    is_known = arguments[0] in ("run", "snapshot", *(job.name for job in jobs.JOBS))
    return arguments[0] if is_known else "(unknown command)"
