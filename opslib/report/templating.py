"""The HTML templates. They escape and redact every value that is not marked safe."""

import re
from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

from opslib.common.redaction import sanitize_text


@cache
def read_asset(name: str) -> Markup:
    return Markup(files("opslib.report").joinpath("templates", name).read_text(encoding="utf-8"))


@cache
def compute_script_hash(script: str) -> str:
    """Return the digest by which a Content-Security-Policy allows an inline script."""
    return b64encode(sha256(script.encode()).digest()).decode()


def _sanitize_value(value: object) -> object:
    return value if isinstance(value, Markup) else sanitize_text(str(value))


_templates = Environment(
    loader=FunctionLoader(lambda name: str(read_asset(name))),
    autoescape=True,
    finalize=_sanitize_value,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals["asset"] = read_asset
_templates.globals["script_hash"] = compute_script_hash
_templates.filters["count"] = "{:,.0f}".format
_templates.tests["token"] = re.compile(r"[0-9a-f]{24}").fullmatch


def render_template(template: str, **context: object) -> str:
    return _templates.get_template(template).render(context)
