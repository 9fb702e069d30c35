"""The views of a run as a whole: how it starts, and how it ended."""

import pandas as pd

from opslib.report.elements import CodeBlock, RunView, Table, Verdict, View, ViewElement
from opslib.report.text import format_explanation, get_status_style
from opslib.runs.result import NextStep, Result


def build_opening_view(result: Result) -> View:
    facts = {"run": result.run, "operator": result.operator}
    facts |= result.environment | result.parameters
    frame = pd.DataFrame({"setting": list(facts), "value": [str(v) for v in facts.values()]})
    return RunView(Table("This run", frame))


def build_closing_view(result: Result, *footer: str, is_interactive: bool = False) -> View:
    """If `is_interactive`, each next step also names a notebook and its parameters."""
    verdict = Verdict(result.verdict, get_status_style(result))
    elements: list[ViewElement] = [verdict, *format_explanation(result)]
    for step in result.next_steps:
        elements.append(f"{'Or' if step.is_alternative else 'Next'}: {step.what}")
        if step.command:
            is_notebook = is_interactive and step.job
            elements.append(CodeBlock(_format_assignments(step) if is_notebook else step.command))
    if result.summary:
        elements.append(CodeBlock("\n".join(result.summary)))
    return RunView(*elements, *footer)


def _format_assignments(step: NextStep) -> str:
    """Return the lines for a parameters cell that are equivalent to the step's command."""
    return "\n".join(
        [
            f"# In {step.job}.ipynb, set these, leave the others at their defaults, and run all:",
            *(f"{name} = {value!r}" for name, value in step.parameters.items()),
            f"# Or in a terminal: {step.command}",
        ]
    )
