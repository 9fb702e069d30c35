"""The base classes of the jobs' parameter models."""

from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from opslib.errors import UsageError
from opslib.jobs.parameter_types import Reason


class Parameters(BaseModel):
    """A job's one typed model: its flags, its notebook's parameters and its keyword arguments."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @classmethod
    def validate_values(
        cls,
        values: Mapping[str, Any],
        *,
        injected: Collection[str] = (),
        declared: Collection[str] = (),
    ) -> Self:
        """Validate `values`, or raise UsageError.

        `injected` are the names that papermill assigned, and `declared` are the names in the
        notebook's parameters cell.
        """
        require_known_names(values, cls.model_fields)
        require_known_names(injected, [*declared, *values])
        for name in injected:
            # YAML reads `project:` as None, which would otherwise mean "no filter".
            if name in values and values[name] is None:
                raise UsageError(f"Bad {name}: it is blank. Give it a value, or leave it out.")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UsageError(format_validation_error(error)) from None

    def format_flags(self, **overrides: object) -> list[str]:
        """Return the command-line arguments for these parameters, with `overrides` applied.

        An override of None or False omits the flag. A list becomes one comma-separated value.
        """
        arguments = []
        values = self.model_dump(mode="json", exclude_defaults=True) | overrides
        for name, value in values.items():
            flag = "--" + name.replace("_", "-")
            if value is True:
                arguments.append(flag)
            elif value is not None and value is not False:
                text = _format_flag_value(value)
                arguments += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
        return arguments


class WriteParameters(Parameters):
    """The parameters of every job that can write."""

    live: bool = False
    """Write. Without it, only show what would be written."""
    reason: Reason | None = None
    """Why this run is made, such as a ticket number. It is saved in the audit record."""


def require_known_names(names: Iterable[str], known_names: Iterable[str]) -> None:
    """Raise UsageError for the first of `names` that is not in `known_names`."""
    known_names = list(dict.fromkeys(known_names))
    for name in names:
        if name not in known_names:
            matches = get_close_matches(name.lower(), known_names, n=1)
            hint = f' Did you mean "{matches[0]}"?' if matches else ""
            known = ", ".join(known_names) or "none"
            raise UsageError(f'Unknown parameter "{name}" (known: {known}).{hint}')


def format_validation_error(error: ValidationError) -> str:
    """Return one sentence per problem, without the input values."""
    sentences = []
    for problem in error.errors():
        prefix = f"Bad {problem['loc'][0]}: " if problem["loc"] else ""
        sentences.append(f"{prefix}{problem['msg'].removeprefix('Value error, ').rstrip('.')}.")
    return " ".join(sentences)


def _format_flag_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
