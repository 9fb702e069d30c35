"""What DEMI's public API answered, as a table and as sentences."""

from operator import attrgetter

import pandas as pd
from more_itertools import map_reduce

from opslib.demi.public_client import PublicAnswer, PublicCheck, PublicRoute
from opslib.model.kinds import Kind
from opslib.report.elements import Table, View

NOT_CHECKED = "The public site was not checked: DEMI_PUBLIC_BASE is not set."


def build_public_check_view(check: PublicCheck | None) -> View:
    """Return one row per record, with the answer of each route. Served records come first."""
    if check is None:
        return View(NOT_CHECKED)
    rows = [
        {
            "kind": kind.name,
            "id": key,
            **{probe.route.value: probe.answer.value for probe in probes},
            "why unknown": "; ".join(dict.fromkeys(p.reason for p in probes if p.reason)),
        }
        for (kind, key), probes in map_reduce(check.probes, attrgetter("kind", "key")).items()
    ]
    rows.sort(
        key=lambda row: [
            answer not in row.values() for answer in (PublicAnswer.SERVED, PublicAnswer.UNKNOWN)
        ]
    )
    frame = pd.DataFrame(
        rows, columns=["kind", "id", *PublicRoute, "why unknown"], dtype=str
    ).fillna("")
    return View(Table("What the public site answers", frame, describe_sample(check)))


def select_records(
    check: PublicCheck, answer: PublicAnswer, *routes: PublicRoute
) -> list[tuple[Kind, str]]:
    """Return the records with `answer` on any of `routes`, or on any route at all."""
    probes = (p for p in check.probes if p.answer is answer and p.route in (routes or PublicRoute))
    return list(dict.fromkeys((probe.kind, probe.key) for probe in probes))


def describe_sample(check: PublicCheck) -> str:
    if check.checked_count == check.total_count:
        return ""
    return f"Only a sample was checked: {check.checked_count:,} of {check.total_count:,} records."
