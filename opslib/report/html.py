"""The HTML templates. They escape and redact every value that is not marked safe."""

import re
from functools import cache
from importlib.resources import files

from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

from opslib.report.log import printable


@cache
def asset(name: str) -> Markup:
    return Markup(files("opslib.report").joinpath("templates", name).read_text(encoding="utf-8"))


def _finalize(value: object) -> object:
    return value if isinstance(value, Markup) else printable(str(value))


_templates = Environment(
    loader=FunctionLoader(lambda name: str(asset(name))),
    autoescape=True,
    finalize=_finalize,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals["asset"] = asset
_templates.filters["count"] = "{:,.0f}".format
_templates.tests["token"] = re.compile(r"[0-9a-f]{24}").fullmatch


def render(template: str, **context: object) -> str:
    return _templates.get_template(template).render(context)
