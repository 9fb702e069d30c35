"""What an id is, and what a kind's name is, wherever an operator gives one."""

import re
from collections.abc import Iterator, Mapping

from opslib.errors import UsageError
from opslib.model.kinds import KINDS, Kind

MAX_ID_TEXT_LENGTH = 1_000_000
"""The most characters in one id parameter: about 40,000 ids."""

ID_FORMAT_MESSAGE = (
    "give an Eagle id (24 hex digits), the id of a project or another row in DEMI, "
    "or a URL that has one"
)

_EAGLE_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{24}(?![0-9a-f])")
_DEMI_ID = re.compile(
    r"(?:^|/)([0-9]{1,9}|engage-[0-9]+|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})(?=$|[/#])"
)
"""A Track project's number, an ENGAGE row's id, or the UUID of a row that DEMI created."""
_URL_PARAMETERS = re.compile(r";[^/?#]*|\?[^#]*")
_URL_BOUNDARY = re.compile(r"\s+|[,;](?=\W?https?://)")
_ID_SEPARATOR = re.compile(r"[,;|]")
_PUNCTUATION = "\"'`<>,.:=()[]{}\ufeff\u200b\u2018\u2019\u201c\u201d"
_ID_LABELS = frozenset({"", "new", "id", "_id", "$oid", "objectid"})
_SCIENTIFIC_NOTATION = re.compile(r"[0-9][0-9.,]*e\+[0-9]+")


def extract_ids(text: str) -> Iterator[str]:
    """Yield the ids in `text`, in lower case. Raises ValueError if it contains anything else.

    An id may be quoted, wrapped as MongoDB's tools print it, or part of a site URL.
    """
    for word in _URL_BOUNDARY.split(text.lower()):
        if _SCIENTIFIC_NOTATION.fullmatch(word):
            raise ValueError(
                f"a spreadsheet turned an id into the number {word[:30]}; import its column as text"
            )
        # In a URL, an id after `;` or `?` is usually a filter value, so the path has precedence.
        path = _URL_PARAMETERS.sub("", word) if "/" in word else word
        for part in (part.strip(_PUNCTUATION) for part in _ID_SEPARATOR.split(path)):
            matches = _EAGLE_ID.findall(part) or _DEMI_ID.findall(part)
            if not matches and "/" in part:
                matches = _EAGLE_ID.findall(word)
            if not matches and part not in _ID_LABELS:
                raise ValueError(ID_FORMAT_MESSAGE)
            # The last id of a path is the most specific: /p/PROJECT/cp/PERIOD/details.
            yield from matches[-1:] if "/" in part else matches


def parse_record_ids(value: object) -> tuple[str, ...]:
    """Return the distinct ids in a value or a list of values, in their order. Raises ValueError."""
    record_ids: dict[str, None] = {}
    for item in value if isinstance(value, list | tuple | set | frozenset) else [value]:
        if isinstance(item, float) or (isinstance(item, int) and len(str(item)) in range(10, 24)):
            raise ValueError("papermill read this id as a number; pass it with -r instead of -p")
        if len(text := str(item)) > MAX_ID_TEXT_LENGTH:
            raise ValueError(f"it is over {MAX_ID_TEXT_LENGTH:,} characters; use --ids-file")
        if not text.strip():
            raise ValueError("it is blank")
        record_ids |= dict.fromkeys(extract_ids(text))
    if not record_ids:
        raise ValueError(f"it is empty; {ID_FORMAT_MESSAGE}")
    return tuple(record_ids)


def parse_record_id(value: object) -> str:
    """Return the one id in `value`. Raises ValueError if it has none or several."""
    record_ids = parse_record_ids(value)
    if len(record_ids) > 1:
        raise ValueError(f"it has {len(record_ids)} ids; give one id per run")
    return record_ids[0]


def is_record_id(text: str) -> bool:
    """Return whether `text` is exactly one id, as `parse_record_id` returns it."""
    return bool(_EAGLE_ID.fullmatch(text) or _DEMI_ID.fullmatch(text))


def require_record_id(value: object, parameter_name: str) -> str:
    """Like `parse_record_id`, but raises a UsageError that names the parameter."""
    try:
        return parse_record_id(value)
    except ValueError as error:
        raise UsageError(f"Invalid {parameter_name}: {error}.") from None


def find_kind(name: str) -> Kind | None:
    """Return the kind with this name, push name or noun, in any case, singular or plural."""
    return _KINDS_BY_SPELLING.get(_normalize_kind_name(name))


def parse_kinds(value: object, choices: Mapping[str, Kind] = KINDS) -> list[Kind]:
    """Return the kinds that a list or its text names, in write order. Raises ValueError.

    `choices` are the accepted kinds, by the names that an error message lists.
    """
    expected = f"choose from {', '.join(choices)}"
    selected = set()
    # A list is read from its text, because papermill's -p passes `[a, b]` as a string.
    for name in re.findall(r"[^,\s\[\](){}'\"\ufeff\u200b]+", str(value)):
        if (kind := find_kind(name)) not in choices.values():
            raise ValueError(f'"{name[:40]}" is unknown; {expected}')
        selected.add(kind)
    if not selected:
        raise ValueError(f"it is empty; {expected}")
    return [kind for kind in choices.values() if kind in selected]


def _normalize_kind_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower()).removesuffix("s")


_KINDS_BY_SPELLING = frozendict(
    (_normalize_kind_name(name), kind)
    for kind in KINDS.values()
    for name in (kind.name, kind.push_kind, kind.noun, kind.noun.split()[-1])
    if name
)
