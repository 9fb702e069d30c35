"""Builds a DEMI row from an Eagle record, keeping what the record cannot tell us."""

from datetime import datetime

from opslib.rules.access import Level, Read, level_of, with_read
from opslib.rules.content import Labels
from opslib.rules.kinds import Kind
from opslib.rules.owned import claim_announcement, copied_update_read, pushed_at
from opslib.rules.values import ABSENT, Record, Row, as_object, iso, raw_record

COPIED_READ = "sources.eagle.read"
_SAME_WRITE = 60
"""Seconds between a push's stamp and the row's `_ts` within which that push wrote it last."""


def content_of(kind: Kind, record: Record, stored: Row | None, labels: Labels) -> Row:
    """The content that a record maps to, with what Eagle withholds taken from the stored row."""
    if stored is None:
        return kind.content(record, labels)
    known, raw = dict(record), raw_record(stored)
    for field, row_field in _withheld(kind, record).items():
        if value := stored.get(row_field) or raw.get(field):
            known[field] = value
    content = kind.content(known, labels)
    for field in kind.labelled:
        # Eagle's push can name a List item that its public search does not show us.
        item = content[f"{field}Id"]
        if item and item not in labels and stored.get(f"{field}Id") == item and stored.get(field):
            content[field] = stored[field]
    return content


def _withheld(kind: Kind, record: Record) -> dict[str, str]:
    fields = {field: at for field, at in kind.withheld.items() if field not in record}
    if record.get("isAnonymous") is False:
        fields.pop("author", None)  # Eagle would have shown it, so there is none
    return fields


def build_row(
    kind: Kind,
    record: Record,
    *,
    read: Read,
    placement: Row,
    stored: Row | None = None,
    labels: Labels,
    now: datetime,
) -> Row:
    """The row to store. Every key of `stored` that the mapping does not produce is kept."""
    content = content_of(kind, record, stored, labels)
    identity = {"id": record["_id"], "eagleId": record["_id"], **kind.constants}
    row = with_read({**(stored or {}), **identity, **content, **placement}, read)
    row = {key: value for key, value in row.items() if value is not ABSENT}
    if kind.keeps_record:
        raw = {**_still_true(kind, record, raw_record(row), labels), **record}
        row["sources"] = {**as_object(row.get("sources")), "eagle": raw}
    row = kind.own(row, record, now)
    is_announced = kind.announced and level_of(read) == Level.PUBLIC
    return claim_announcement(row, now) if is_announced else row


def _still_true(kind: Kind, record: Record, old: Record, labels: Labels) -> Record:
    """The keys of an old copy of the record that today's answer does not contradict."""
    withheld = _withheld(kind, record)
    decisive = ("read", kind.parent_field)
    unsaid = {key: value for key, value in old.items() if key not in record and key not in decisive}
    if not unsaid:
        return {}
    known = {**record, **{key: unsaid[key] for key in withheld if key in unsaid}}
    content = kind.content(known, labels)
    if not differing_fields(kind.content({**unsaid, **known}, labels), content):
        return unsaid
    return {
        key: value
        for key, value in unsaid.items()
        if not differing_fields(kind.content({key: value, **known}, labels), content)
    }


def differing_fields(stored: Row, content: Row) -> list[str]:
    """The mapped fields whose stored value means something else."""
    return [
        field
        for field, value in content.items()
        if (held := stored.get(field)) != value and not _means_the_same(field, held, value)
    ]


def _means_the_same(field: str, stored: object, mapped: object) -> bool:
    if mapped is ABSENT:
        return not stored
    if stored is None:
        return mapped is False or mapped in ("", [])
    # A date that MongoDB holds as text is pushed in full ISO form, and searched as it is.
    return "date" in field.lower() and iso(stored) is not None and iso(stored) == iso(mapped)


def stale_fields(kind: Kind, record: Record, stored: Row, labels: Labels) -> list[str]:
    """The content fields that a rewrite would change, and should."""
    content = content_of(kind, record, stored, labels)
    fields = differing_fields(stored, content)
    if fields and kind.keeps_record and was_pushed_last(stored):
        # DEMI mapped this same record itself, and its mapping may be newer than ours.
        pushed = content_of(kind, raw_record(stored), stored, labels)
        if not differing_fields({k: v for k, v in pushed.items() if v is not ABSENT}, content):
            fields = []
    if kind.announced and _shape(raw_record(stored).get("read")) != _shape(
        copied_update_read(record)
    ):
        fields.append(COPIED_READ)
    return fields


def was_pushed_last(row: Row) -> bool:
    """Whether the last write to this row was DEMI's own handling of a push."""
    stamp = pushed_at(row)
    return bool(stamp and raw_record(row) and abs(row.get("_ts", 0) - stamp) <= _SAME_WRITE)


def _shape(read: object) -> object:
    return level_of(read) if read else read
