"""The views of a run as a whole: how it starts, and how it ended."""

import shlex
from collections.abc import Iterator

import pandas as pd

from opslib.report.elements import CodeBlock, RunView, Table, View, ViewElement
from opslib.runs.result import NextStep, Result

_POSITIONAL_PARAMETERS = frozendict(undo="run_id", investigate="id")


_NOTEBOOK_JOBS = ("backfill", "doctor", "investigate", "reconcile", "repair", "repush", "undo")


def build_opening_view(result: Result) -> View:
    facts = {"run": result.run, "operator": result.operator}
    facts |= result.environment | result.parameters
    frame = pd.DataFrame({"setting": list(facts), "value": [str(v) for v in facts.values()]})
    return RunView(Table("This run", frame))


def build_closing_view(result: Result, *footer: str, is_interactive: bool = False) -> View:
    """If `is_interactive`, each next step also names a notebook and its parameters."""
    elements: list[ViewElement] = [result.verdict, *(f"Cause: {cause}" for cause in result.causes)]
    if result.summary:
        elements.append(CodeBlock("\n".join(result.summary)))
    for step in result.next_steps:
        elements.append(f"{'Or' if step.is_alternative else 'Next'}: {step.what}")
        if step.command:
            lines = _format_notebook_instructions(step) if is_interactive else []
            elements.append(CodeBlock("\n".join(lines) or step.command))
    return RunView(*elements, *footer)


def _format_notebook_instructions(step: NextStep) -> Iterator[str]:
    """Yield the assignments for a parameters cell that are equivalent to the step's command."""
    program, job, *arguments = [*shlex.split(step.command or ""), ""]
    if program != "opslib" or job not in _NOTEBOOK_JOBS:
        return
    parameters: dict[str, object] = {}
    name = _POSITIONAL_PARAMETERS.get(job, "")
    for argument in arguments[:-1]:
        if argument.startswith("--"):
            flag, has_value, value = argument.removeprefix("--").partition("=")
            name = flag.replace("-", "_")
            parameters[name] = value if has_value else parameters.get(name, True)
        else:
            previous = parameters.get(name, True)
            parameters[name] = argument if previous is True else f"{previous},{argument}"
    yield f"# In {job}.ipynb, set these, leave the other parameters at their defaults, and run all:"
    yield from (f"{name} = {value!r}" for name, value in parameters.items())
    yield f"# Or in a terminal: {step.command}"
