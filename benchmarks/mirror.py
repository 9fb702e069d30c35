"""The initial states of the mirror. Each function turns a corpus into (kind, row) pairs."""

import random
import time

from opslib.model.kinds import COMMENTS, DOCUMENTS, PROJECTS
from opslib.sandbox.corpus import build_project_rows
from opslib.sandbox.drift import get_first_notification
from opslib.sandbox.seed import build_mirror_rows


def build_projects_only(records):
    """The mirror before the first backfill."""
    return ((PROJECTS, row) for row in build_project_rows(records))


def build_in_sync(records):
    return build_mirror_rows(records)


def build_with_id_collision(records):
    """The first notification's children are stored under the private Track project with its id."""
    return build_mirror_rows(records, misfiled=get_first_notification(records))


def build_all_stale(records):
    """Every row but the projects has stale content."""
    for kind, row in build_mirror_rows(records):
        yield kind, row if kind is PROJECTS else _make_stale(kind, row)


def build_some_stale(records, *, stale_count, kinds=(DOCUMENTS, COMMENTS)):
    """A seeded random sample of `stale_count` rows of `kinds`, or all of them, is stale."""
    pairs = list(build_mirror_rows(records))
    indexes = [index for index, (kind, _) in enumerate(pairs) if kind in kinds]
    for index in random.Random(0).sample(indexes, min(stale_count, len(indexes))):
        kind, row = pairs[index]
        pairs[index] = kind, _make_stale(kind, row)
    return pairs


def build_just_pushed(records):
    """Every row has just been written by Eagle's push."""
    for kind, row in build_mirror_rows(records):
        yield kind, row | {"eaglePushedAt": round(time.time() * 1000)}


def _make_stale(kind, row):
    return row | {kind.title_field: "Out of date"}
