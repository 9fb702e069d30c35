"""The notebook that is saved as a run's audit record."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

lazy from papermill.translators import translate_parameters

from opslib import errors
from opslib.common.redaction import (
    MIN_SECRET_LENGTH,
    REDACTED,
    cache_secrets,
    redact_secrets,
    sanitize_exception,
)
from opslib.report.html import NOTEBOOK_ONLY_TAG
from opslib.report.templating import render_template
from opslib.report.text import build_run_facts, format_status, list_related_runs
from opslib.runs.result import Result
from opslib.runtime.ipython import METADATA_KEY, read_assigned_values
lazy from opslib.report.elements import View
lazy from opslib.report.run_views import build_closing_view

Notebook = dict[str, Any]
Cell = dict[str, Any]

CODE_ERRORS = frozenset(
    {"ImportError", "IndentationError", "ModuleNotFoundError", "NameError", "SyntaxError"}
)
"""The errors whose message quotes only code, and so cannot contain a row or a secret."""

AUDIT_RECORD_VARIABLE = "IS_OPSLIB_AUDIT_RECORD"
"""A job does not start in a kernel that has this variable. JupyterLab's Run All can continue after
a cell that raises at once, so the error alone would not stop it."""

_HEADER_ID, _GUARD_ID = "opslib-status", "opslib-guard"
_GUARD_SOURCE = (
    "# This cell stops Run All, which would run the job again.\n"
    f"{AUDIT_RECORD_VARIABLE} = True\n"
    'raise RuntimeError("This is an audit record. Get a new copy with: opslib notebooks DIR")'
)
_NOTICES = frozendict(
    running="This run has not finished. It is still running, or it was killed.",
    failed="This run failed. Cells without a number never ran.",
    interrupted="This run was interrupted. Cells without a number never ran.",
)
_SECRET_NAME = re.compile(
    r"secret|passw|credential|webhook|connection_?string|(?:^|_)(?:pwd|token)(?:$|_)"
    r"|(?:^|api|apim|access|account|cosmos|master|private|subscription)_?key$",
    re.IGNORECASE,
)


@cache_secrets()
def build_audit_notebook(notebook: Notebook, result: Result) -> Notebook:
    """Return a redacted, locked copy of `notebook`, whose first cell describes the run."""
    cells = [cell for cell in notebook["cells"] if cell.get("id") not in (_HEADER_ID, _GUARD_ID)]
    cells = [_build_header_cell(result), _build_guard_cell(), *map(_redact_errors, cells)]
    locked = {"editable": False, "deletable": False}
    cells = [
        {"id": f"cell-{index}", **cell, "metadata": {**cell["metadata"], **locked}}
        for index, cell in enumerate(cells)
    ]
    record_metadata = {"format": 2, "status": result.status, "run": result.run}
    metadata = {**notebook["metadata"], METADATA_KEY: record_metadata}
    metadata.pop("widgets", None)  # their state can be from an earlier execution
    return _redact_notebook({**notebook, "cells": cells, "metadata": metadata, "nbformat_minor": 5})


def format_notebook(notebook: Notebook) -> str:
    return json.dumps(notebook, indent=1) + "\n"


def is_audit_notebook(notebook: Notebook) -> bool:
    return "status" in notebook["metadata"].get(METADATA_KEY, {})


def create_notebook(cells: Iterable[Cell]) -> Notebook:
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return {"cells": list(cells), "metadata": {"kernelspec": kernel}, "nbformat": 4}


def create_markdown_cell(source: str) -> Cell:
    return {"cell_type": "markdown", "metadata": {}, "source": source}


def create_code_cell(
    source: str, outputs: Iterable[Mapping[str, Any]] = (), *, execution_count: int | None = None
) -> Cell:
    return {
        "cell_type": "code",
        "execution_count": execution_count,
        "metadata": {},
        "outputs": list(outputs),
        "source": source,
    }


def redact_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return a notebook's `parameters` without the values whose name suggests a secret."""
    return {
        name: REDACTED if _SECRET_NAME.search(name) else _redact_strings(value, [])
        for name, value in parameters.items()
    }


def iterate_tagged_cells(notebook: Notebook, tag: str) -> Iterator[Cell]:
    return (cell for cell in notebook["cells"] if tag in cell["metadata"].get("tags", []))


def _build_header_cell(result: Result) -> Cell:
    facts = build_run_facts(result, include_defaults=True)
    facts |= {label: name for label, name in list_related_runs(result) if label != "Includes"}
    source = render_template(
        "audit_header.html.j2",
        result=result,
        status=format_status(result),
        notice=_NOTICES.get(result.status),
        facts=facts,
    )
    # Jupyter extracts `$...$` as LaTeX before it parses the Markdown.
    cell = create_markdown_cell(source.replace("$", "&#36;").replace("\\", "&#92;"))
    return cell | {"id": _HEADER_ID, "metadata": {"tags": [NOTEBOOK_ONLY_TAG]}}


def _build_guard_cell() -> Cell:
    cell = create_code_cell(_GUARD_SOURCE)
    return cell | {"id": _GUARD_ID, "metadata": {"tags": [NOTEBOOK_ONLY_TAG]}}


def _redact_errors(cell: Cell) -> Cell:
    """Remove the text of errors raised outside a step: nothing has kept rows out of it."""
    if "outputs" not in cell:
        return cell
    outputs = []
    for output in cell["outputs"]:
        if output["output_type"] == "error":
            name = output["ename"]
            message = output["evalue"] if hasattr(errors, name) or name in CODE_ERRORS else ""
            line = f"{name}: {message}".removesuffix(": ")
            output = {**output, "evalue": message, "traceback": [line]}
        outputs.append(output)
    return {**cell, "outputs": outputs}


def _redact_notebook(notebook: Notebook) -> Notebook:
    """Redact secrets, and the value of each parameter that is undeclared or named like a secret."""
    declared_names: set[str] = set()
    secret_values: list[str] = []
    for cell in iterate_tagged_cells(notebook, "parameters"):
        declared_names.update(words := re.findall(r"\w+", cell["source"]))
        if any(map(_SECRET_NAME.search, words)):
            defaults = read_assigned_values(cell["source"])
            secrets = {
                n: v for n, v in defaults.items() if _SECRET_NAME.search(n) and v is not None
            }
            secret_values += map(str, secrets.values())
            for name in secrets:
                assignment = rf"(?m)^(\s*{name}\b[^=\n]*=\s*).*"
                cell["source"] = re.sub(assignment, rf'\1"{REDACTED}"', cell["source"])
    papermill = notebook["metadata"].get("papermill", {})
    if parameters := papermill.get("parameters"):
        secret_values += (str(v) for name, v in parameters.items() if _SECRET_NAME.search(name))
        redacted_parameters = redact_parameters(parameters) | dict.fromkeys(
            parameters.keys() - declared_names, REDACTED
        )
        notebook["metadata"]["papermill"] = {**papermill, "parameters": redacted_parameters}
        for cell in iterate_tagged_cells(notebook, "injected-parameters"):
            cell["source"] = translate_parameters(None, "python", redacted_parameters)
    secret_values = [value for value in secret_values if len(value) >= MIN_SECRET_LENGTH]
    redacted: Notebook = _redact_strings(notebook, secret_values)
    return redacted


def _redact_strings(value: Any, secret_values: list[str]) -> Any:
    if isinstance(value, str):
        for secret in secret_values:
            value = value.replace(secret, REDACTED)
        return redact_secrets(value)
    if isinstance(value, Mapping):
        return {key: _redact_strings(item, secret_values) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact_strings(item, secret_values) for item in value]
    return value


class StepOutput(NamedTuple):
    call: str
    """Such as `apply('comments')`."""
    title: str
    value: object
    """What the step returned, or the error that it raised."""


def build_step_notebook(result: Result, start_call: str, steps: Iterable[StepOutput]) -> Notebook:
    """Return a notebook with a heading and a code cell for each of `steps`."""
    cells = [create_code_cell(f"import opslib\n\nrun = opslib.{start_call}")]
    for step in steps:
        cells += _build_step_cells(step)
    cells += _build_step_cells(StepOutput("result", "Result", build_closing_view(result)))
    code_cells = (cell for cell in cells if cell["cell_type"] == "code")
    for execution_count, cell in enumerate(code_cells, 1):
        cell["execution_count"] = execution_count
    return create_notebook(cells)


def _build_step_cells(step: StepOutput) -> Iterator[Cell]:
    yield create_markdown_cell(f"## {step.title}")
    yield create_code_cell(f"run.{step.call}", _build_outputs(step.value))
    for name in step.value.detail_names if isinstance(step.value, View) else ():
        title = name.replace("_", " ").capitalize()
        detail = StepOutput(f"{step.call}.{name}", title, getattr(step.value, name))
        yield from _build_step_cells(detail)


def _build_outputs(value: object) -> Iterator[dict[str, Any]]:
    if isinstance(value, BaseException):
        name = type(value).__name__
        yield {"output_type": "error", "ename": name, "evalue": str(value), "traceback": []}
    elif isinstance(value, View):
        try:
            data = {"text/html": value._repr_html_(), "text/plain": repr(value)}
        except Exception as error:  # one table or chart must not cost the run its record
            data = {"text/plain": f"This output could not be rendered. {sanitize_exception(error)}"}
        yield {"output_type": "display_data", "data": data, "metadata": value.output_metadata}
