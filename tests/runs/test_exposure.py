from datetime import timedelta

import pytest

from opslib import Investigate, Reconcile, Repair, Undo
from opslib.runs.directory import get_runs_root
from opslib.runs.exposure import read_exposure
from opslib.runs.tables import FindingRow
from tests.support.small_corpus import create_small_environment
from tests.support.stored_runs import SYSTEMS, create_stored_run

RECORD_ID, PROJECT_ID = "5faf0000000000000000000b", "5faf0000000000000000000c"
LEAK = FindingRow(
    RECORD_ID,
    "documents",
    "unpublishedOrDeleted",
    parent="Quarry (Track project 102)",
    parent_id=PROJECT_ID,
    is_leak=True,
)
HIDE = LEAK._replace(action="done: hide")
RESTORE = FindingRow(RECORD_ID, "documents", "undo", action="done: restore")
LIVE = {"parameters": {"live": True}}


def create_run(hours_ago, *rows, **fields):
    return create_stored_run(hours_ago=hours_ago, lines=rows, **fields)[0].path.name


def read_episodes():
    return read_exposure(get_runs_root(), SYSTEMS["mirror"], RECORD_ID).episodes


def read_hours():
    """Return each episode's shortest and longest duration."""
    durations = ((e.shortest_duration, e.longest_duration) for e in read_episodes())
    return [
        tuple(None if d is None else round(d / timedelta(hours=1)) for d in p) for p in durations
    ]


def test_read_exposure_three_leaks_bounds_each_by_run_starts_and_ends():
    create_run(100, hours=1)
    create_run(90, LEAK, hours=2)
    create_run(80, LEAK, hours=3)
    clean_run = create_run(70, hours=4)
    create_run(60, LEAK, hours=5)
    repair = create_run(50, HIDE, job="repair", hours=6, **LIVE)
    create_run(40, LEAK)

    assert read_hours() == [(88 - 80, 100 - 66), (55 - 50, 70 - 44), (0, None)]
    assert [(e.ending_run and e.ending_run.name, e.is_ended_by_write) for e in read_episodes()] == [
        (clean_run, False),
        (repair, True),
        (None, False),
    ]


@pytest.mark.parametrize(
    "run",
    [
        {"job": "repair"},
        {"job": "backfill"},
        {"job": "repair", "status": "interrupted"},
        {"job": "investigate", "coverage": {}, "parameters": {"id": RECORD_ID}},
        {"job": "investigate", "coverage": {}, "parameters": {"id": PROJECT_ID}},
        {"parameters": {"id": [RECORD_ID]}},
        {"parameters": {"project": PROJECT_ID}},
        {"parameters": {"project": "102"}},
        {"parameters": {"ids_file": "ids.txt"}, "lines": [LEAK._replace(is_leak=False)]},
    ],
    ids=str,
)
def test_read_exposure_run_that_compared_record_bounds_both_ends(run):
    create_stored_run(hours_ago=9, **run)
    create_run(5, LEAK)
    create_stored_run(hours_ago=2, **run)

    assert read_hours() == [(0, 7)]


@pytest.mark.parametrize(
    "run",
    [
        {"coverage": {"documents": "incomplete"}},
        {"status": "running"},
        {"job": "backfill", "parameters": {"since": "2026-01-01"}},
        {"job": "investigate", "status": "failed", "parameters": {"id": RECORD_ID}},
        {"job": "repush"},
        {"parameters": {"id": [PROJECT_ID]}},
        {"parameters": {"project": "10"}},
        {"parameters": {"ids_file": "ids.txt"}},
        {"lines": [FindingRow(RECORD_ID, "documents", "held", demi_access="public")]},
        {"job": "undo", "lines": [RESTORE._replace(action="would restore")]},
        {"environment": {"mirror": "sqlite:////rehearsal.db"}, "lines": [HIDE]},
    ],
    ids=str,
)
def test_read_exposure_run_without_evidence_leaves_leak_open(run):
    create_run(5, LEAK)
    create_stored_run(hours_ago=2, **run)

    assert [episode.ending_run for episode in read_episodes()] == [None]


@pytest.mark.parametrize("relation", ["plan", "from_run"])
def test_read_exposure_targeted_run_ends_leak_only_if_record_was_target(relation):
    names = [create_run(9), create_run(8, LEAK._replace(action="would hide"), job="repair")]
    for hours_ago, name in zip((7, 6), names, strict=True):
        fields = {"parameters": {relation: name}, "related_runs": {relation: name}}
        create_run(hours_ago, job="repair", **fields)

    assert read_hours() == [(0, 3)]


def test_read_exposure_write_that_leaves_leak_keeps_it_open():
    create_run(5, LEAK._replace(action="done: move"), LEAK, job="repair", **LIVE)

    assert [episode.ending_run for episode in read_episodes()] == [None]


def test_read_exposure_undo_of_fix_starts_leak_and_its_undo_ends_it():
    repair = create_run(20, HIDE, job="repair", **LIVE)
    undo = create_run(10, RESTORE, job="undo", related_runs={"undoes": repair}, hours=1, **LIVE)
    create_run(6, LEAK)
    hide = RESTORE._replace(visibility="stops being public")
    create_run(4, hide, job="undo", related_runs={"undoes": undo}, **LIVE)

    assert read_hours() == [(0, None), (9 - 6, 10 - 4)]


def test_read_exposure_concurrent_runs_neither_end_nor_repeat_leak():
    create_run(30)
    create_run(20, LEAK, hours=4)
    create_run(19, hours=1)
    create_run(10, HIDE, job="repair", hours=2, **LIVE)
    create_run(9, LEAK, hours=2)

    assert read_hours() == [(16 - 10, 30 - 8)]


def test_read_exposure_real_runs_names_run_at_each_bound(create_environment):
    environment = create_small_environment(create_environment)
    document = environment.get_document()
    project_id = environment.get_row("documents", document["_id"])["projectId"]
    runs = [Reconcile.run(project=project_id, only="documents")]
    environment.eagle.delete_record(document["_id"])
    runs.append(Repair.run(id=document["_id"], hide_unpublished=True, live=True))
    runs.append(Undo.run(run_id=runs[1].result.run, allow_widen=True, live=True))
    environment.eagle.put_record(document)
    runs.append(Investigate.run(id=document["_id"]))
    clean, repair, undo, investigation = (run.result.run for run in runs)

    exposure = read_exposure(get_runs_root(), runs[0].result.environment["mirror"], document["_id"])

    assert [
        (e.last_run_without_leak.name, e.first_run_with_leak.name, e.ending_run.name)
        for e in exposure.episodes
    ] == [(clean, repair, repair), (repair, undo, investigation)]
