import json
import random
import stat
from pathlib import Path

import pytest

from opslib import Backfill, OpsError, Repair, Undo, UsageError
from opslib.cli import main
from opslib.demi.store import WriteResult
from opslib.jobs.undo.changes import get_original_rows
from opslib.jobs.undo.items import UndoSkipReason as Reason
from opslib.model.kinds import DOCUMENTS, ORGANIZATIONS
from opslib.runs.journal import compute_fingerprint
from opslib.sandbox.seed import build_chunk_rows
from tests.support.clock import FakeClock
from tests.support.crash_injection import CrashInjector, run_until_crash
from tests.support.environment import PRIVATE, PUBLIC, get_commands
from tests.support.small_corpus import create_small_environment
from tests.support.stores import SpyStore, call_once_for
from tests.support.undo import get_content


@pytest.fixture
def environment(create_environment):
    return create_small_environment(create_environment)


def run_repair(**parameters):
    return Repair.run(live=True, **parameters).result.run


def run_undo(run_id, **options):
    return Undo.run(run_id=run_id, live=True, **options)


def get_skip_reasons(run):
    return run.apply().skip_reasons


def get_last_id(environment, schema):
    """The id of a published record. A document's or a period's parent is a project."""
    return environment.list_published(schema)[-1]["_id"]


def get_period_and_comments(environment, number):
    """A period and its three comments. Period 0 is the first notification's, and 2 a project's."""
    period = environment.list_published("CommentPeriod")[number]["_id"]
    return period, [
        comment["_id"] for comment in environment.list_published("Comment", period=period)
    ]


def remove_period_and_comments(environment, period, comments):
    environment.remove_row("commentPeriods", period)
    for comment in comments:
        environment.remove_row("comments", comment)


def reparent_document(environment):
    """Eagle moves a document from project 3 to project 1. Returns it, and Eagle's id for 3."""
    document = environment.list_published("Document")[-1]
    environment.eagle.update_record(
        document["_id"], project=environment.get_row("projects", "1")["eagleId"]
    )
    return document["_id"], document["project"]


def assert_skipped(environment, run_id, expected):
    before = environment.take_snapshot()
    run = run_undo(run_id)
    assert get_skip_reasons(run) == expected
    assert run.result.exit_code == 3
    assert environment.take_snapshot() == before


@pytest.mark.parametrize("store", ["sqlite", "cosmos"])
def test_undo_of_backfill_removes_all_but_claimed_updates(create_environment, store):
    environment = create_environment(store).seed_mirror("projects")
    original = environment.take_snapshot()
    backfill = Backfill.run(live=True)
    updates = {at: row for at, row in environment.take_snapshot().items() if at[0] == "updates"}

    run = run_undo(backfill.result.run)

    assert environment.take_snapshot() == original | updates
    assert run.result.exit_code == 3
    assert run.result.verdict == (
        "Undid 160 comments, 10 comment periods, 3 notifications, 20 organizations and "
        "20 list items. That hid 213 records from the public. "
        "Left unresolved: 12 Updates. findings.csv gives the reasons."
    )
    assert set(get_skip_reasons(run).values()) == {Reason.MAY_SEND_EMAIL}


@pytest.mark.parametrize("options", [{}, {"state": "mine.json", "since": "2001-01-01"}])
def test_backfill_after_undo_repeats_undone_stages(environment, options):
    remove_period_and_comments(environment, *get_period_and_comments(environment, 2))
    run_undo(Backfill.run(live=True, **options).result.run)

    second_run = Backfill.run(live=True, **options)

    assert [stage["written"] for stage in second_run.result.counts.values()] == [1, 3]
    assert list(second_run.result.counts) == ["commentPeriods", "comments"]


def test_dry_run_shows_plan_and_writes_nothing(environment):
    environment.inject_id_collision()
    organization = get_last_id(environment, "Organization")
    environment.eagle.update_record(organization, city="Smithers")
    run_id = run_repair()
    before = environment.take_snapshot()

    run = Undo.run(run_id=run_id)

    plan = run.plan()
    assert plan.changes["visibility"].tolist() == ["stops being public"] * 6 + [""]
    assert plan.changes["action"].tolist() == ["restore"] * 3 + ["move back"] * 3 + ["restore"]
    assert run.result.summary[0] == "[undo] comments (this run): would-write=3 already=0 left=0"
    assert get_commands(run) == [f"opslib undo {run_id} --live"]
    assert run.result.exit_code == 0
    assert environment.take_snapshot() == before
    assert not run.folder.journal_file.exists()


def test_undo_writes_children_first_and_is_idempotent(environment):
    remove_period_and_comments(environment, *get_period_and_comments(environment, 0))
    environment.remove_row(
        "notifications", environment.list_published("ProjectNotification")[0]["_id"]
    )
    for document in environment.list_published("Document")[:2]:
        environment.remove_row("documents", document["_id"])
        environment.eagle.delete_record(document["_id"])
    environment.eagle.update_record(environment.get_document()["_id"], sortOrder=7)
    original, run_id, order = get_content(environment), run_repair(), []

    run_undo(
        run_id,
        store=SpyStore(environment.store, before=lambda container, _: order.append(container)),
    )
    second_run = run_undo(run_id)

    assert order == ["comments", "commentPeriods", "documents", "notifications"]
    assert get_content(environment) == original
    assert (
        second_run.result.verdict == "Nothing to undo. The mirror stores 6 rows as before the run."
    )
    assert second_run.result.exit_code == 0


def test_undo_of_undo_restores_repair(environment):
    organization = get_last_id(environment, "Organization")
    environment.eagle.update_record(organization, city="Smithers")
    first = run_undo(run_repair())

    assert environment.get_row("lists", organization)["city"] != "Smithers"
    assert stat.S_IMODE(first.folder.journal_file.stat().st_mode) == 0o600
    assert run_undo(first.result.run).result.exit_code == 0
    assert environment.get_row("lists", organization)["city"] == "Smithers"


def test_undo_skips_row_pushed_since_run(environment):
    document, _ = reparent_document(environment)
    run_id = run_repair()
    environment.push_record(document, displayName="Newer")

    assert_skipped(environment, run_id, {document: Reason.MODIFIED_SINCE_RUN})


def test_undo_with_concurrent_push_keeps_push(environment):
    organization = get_last_id(environment, "Organization")
    environment.eagle.update_record(organization, city="Smithers")
    push = call_once_for(
        organization, lambda: environment.push_record(organization, city="Terrace")
    )

    run = run_undo(run_repair(), store=SpyStore(environment.store, before=push))

    assert environment.get_row("lists", organization)["city"] == "Terrace"
    assert get_skip_reasons(run) == {organization: Reason.MODIFIED_SINCE_RUN}


@pytest.mark.parametrize(
    ("schema", "container"), [("Document", "documents"), ("CommentPeriod", "commentPeriods")]
)
def test_move_back_with_concurrent_unpublish_leaves_no_public_copy(environment, schema, container):
    key = get_last_id(environment, schema)
    environment.eagle.update_record(key, project=environment.get_row("projects", "2")["eagleId"])
    unpublish = call_once_for(key, lambda: environment.push_record(key, read=PRIVATE))

    run = run_undo(run_repair(), store=SpyStore(environment.store, before=unpublish))

    row = environment.get_row(container, key)
    assert (row["projectId"], row["read"]) == ("2", ["staff"])
    assert get_skip_reasons(run) == {key: Reason.MODIFIED_SINCE_RUN}


def test_undo_of_row_written_twice_restores_original(environment):
    period, [comment, *_] = get_period_and_comments(environment, 2)
    environment.remove_row("comments", comment)
    narrow_parent = call_once_for(comment, lambda: environment.push_record(period, read=PRIVATE))
    repaired = Repair.run(live=True, store=SpyStore(environment.store, before=narrow_parent))
    entries = map(json.loads, repaired.folder.journal_file.read_text().splitlines()[1:])
    assert [len(entry["before"]) for entry in entries if entry["key"] == comment] == [0, 1]

    run_undo(repaired.result.run)

    assert environment.get_row("comments", comment) is None


@pytest.mark.parametrize(
    ("second_before", "expected"), [("Terrace", "Terrace"), ("Smithers", "Hope")]
)
def test_original_rows_stop_at_push_between_entries(second_before, expected):
    def build_entry(city_before, city_after):
        after = [compute_fingerprint({"id": "a", "city": city_after})]
        return {"before": [{"id": "a", "city": city_before}], "after": after}

    entries = [build_entry("Hope", "Smithers"), build_entry(second_before, "Kitimat")]

    rows = get_original_rows(ORGANIZATIONS, entries, [{"id": "a", "city": "Kitimat"}])

    assert rows == [{"id": "a", "city": expected}]


def test_undo_of_move_with_allow_widen_restores_period_with_comments(environment):
    environment.inject_id_collision()
    original = get_content(environment)

    assert run_undo(run_repair(), allow_widen=True).result.exit_code == 0
    assert get_content(environment) == original


def test_undo_of_retried_move_leaves_one_copy(environment):
    document, _ = reparent_document(environment)
    old = environment.get_row("documents", document)

    def mark_extracted():
        environment.edit_row("documents", document, contentExtracted=True)

    run_id = run_repair(
        store=SpyStore(environment.store, before=call_once_for(document, mark_extracted))
    )
    assert environment.get_row("documents", document)["projectId"] == "1"

    assert run_undo(run_id).result.exit_code == 0
    row = environment.get_row("documents", document)
    assert (row["projectId"], row["contentExtracted"]) == ("3", True)
    assert row["updatedAt"] == old["updatedAt"]


def test_undo_of_partial_move_never_marks_both_copies(environment):
    document, _ = reparent_document(environment)
    original = get_content(environment)
    run_id = run_until_crash(
        Repair, CrashInjector(environment.store, write_index=0, crash_point="after commit")
    )
    marked = []

    def count_marked_copies():
        marked.append(
            sum(
                "movedFromProjectId" in r
                for r in environment.store.get_rows("documents", [document])
            )
        )

    run_undo(run_id, store=CrashInjector(environment.store, observe=count_marked_copies))

    assert max(marked) == 1
    assert get_content(environment) == original


def test_undo_of_merge_restores_both_copies(environment):
    document = get_last_id(environment, "Document")
    environment.add_row(
        "documents", environment.get_row("documents", document) | {"projectId": "1", "pageCount": 7}
    )
    original = get_content(environment)

    assert run_undo(run_repair()).result.exit_code == 0
    assert get_content(environment) == original


def test_undo_hides_created_document_and_its_chunks_once(environment):
    document = get_last_id(environment, "Document")
    environment.remove_row("documents", document)
    run_id = run_repair()
    environment.add_row(
        "chunks", *build_chunk_rows(DOCUMENTS, environment.get_row("documents", document), 1)
    )

    runs = [run_undo(run_id), run_undo(run_id)]

    [chunk] = environment.list_rows("chunks", documentId=document)
    assert (chunk["read"], environment.get_row("documents", document)["read"]) == (["staff"],) * 2
    assert [list(run.findings["action"]) for run in runs] == [["done: hide"], []]


def test_pushed_comment_skips_siblings_period_and_notification(environment):
    period, comments = get_period_and_comments(environment, 1)
    notification = environment.eagle.get_record(period)["project"]
    remove_period_and_comments(environment, period, comments)
    environment.remove_row("notifications", notification)
    for document in environment.list_published("Document", project=notification):
        environment.eagle.delete_record(document["_id"])
        environment.remove_row("documents", document["_id"])
    run_id = run_repair()
    environment.push_record(comments[0], comment="Newer")

    expected = dict.fromkeys(comments, Reason.PARENT_SKIPPED) | {
        comments[0]: Reason.MODIFIED_SINCE_RUN
    }
    assert_skipped(
        environment, run_id, expected | dict.fromkeys((period, notification), Reason.HAS_CHILDREN)
    )


def test_skipped_comment_skips_its_new_period(environment):
    """The skip propagates: old period, moved comment, new period, that period's comments."""
    (old, [moved, *_]), (new, siblings) = (
        get_period_and_comments(environment, 1),
        get_period_and_comments(environment, 2),
    )
    remove_period_and_comments(environment, new, siblings)
    environment.eagle.update_record(moved, period=new)
    environment.eagle.update_record(old, instructions="Reworded")
    run_id = run_repair()
    environment.push_record(old, instructions="Newer")

    expected = dict.fromkeys((moved, *siblings), Reason.PARENT_SKIPPED)
    assert_skipped(
        environment, run_id, expected | {old: Reason.MODIFIED_SINCE_RUN, new: Reason.HAS_CHILDREN}
    )


def add_comment(environment, period):
    comment = environment.list_published("Comment", period=period)[0] | {"_id": "cd" * 12}
    environment.eagle.put_record(comment)
    assert environment.push_record(comment["_id"]).status == 200


def test_undo_skips_period_move_with_new_comment(environment):
    environment.inject_id_collision()
    period, comments = get_period_and_comments(environment, 0)
    run_id = run_repair(only="commentPeriods")
    add_comment(environment, period)

    assert_skipped(
        environment,
        run_id,
        dict.fromkeys(comments, Reason.PARENT_SKIPPED) | {period: Reason.CHILD_CONFLICT},
    )


def test_stale_plan_is_rechecked(environment):
    period, comments = get_period_and_comments(environment, 2)
    remove_period_and_comments(environment, period, comments)
    clock = FakeClock()
    run = Undo.start(run_id=run_repair(), live=True, clock=clock)
    assert len(run.plan().changes) == 4
    clock.sleep(300)
    add_comment(environment, period)
    before = environment.take_snapshot()

    assert len(run.apply().left) == 4
    assert environment.take_snapshot() == before
    with pytest.raises(OpsError, match="Left unresolved: 3 comments and 1 comment period"):
        run.finish()


def test_period_removal_with_concurrent_comment_is_rolled_back(environment):
    period, comments = get_period_and_comments(environment, 2)
    remove_period_and_comments(environment, period, comments)
    run_id = run_repair()
    push = call_once_for(period, lambda: add_comment(environment, period))

    run = run_undo(run_id, store=SpyStore(environment.store, before=push))

    assert get_skip_reasons(run) == {period: Reason.HAS_CHILDREN}
    assert environment.get_row("commentPeriods", period)["read"] == PUBLIC


def test_undo_skips_hidden_rows(environment):
    keys = [
        get_last_id(environment, schema)
        for schema in ("Document", "Comment", "RecentActivity", "List")
    ]
    for key in keys:
        environment.eagle.update_record(key, read=PRIVATE)

    assert_skipped(
        environment, run_repair(hide_unpublished=True), dict.fromkeys(keys, Reason.WIDENS_ACCESS)
    )


def test_undo_skips_hidden_project(environment):
    document = environment.list_published("Document")[-1]
    environment.eagle.update_record(document["project"], read=PRIVATE)
    expected = dict.fromkeys((document["_id"], document["project"]), Reason.WIDENS_ACCESS)

    assert_skipped(environment, run_repair(hide_unpublished=True), expected)


def test_undo_skips_public_own_read_on_private_document(environment):
    documents = [
        r["_id"]
        for r in environment.list_published("Document", project=environment.inject_id_collision())
    ]
    for document in documents:
        environment.eagle.update_record(document, read=PRIVATE)
    assert environment.get_row("documents", documents[0])["read"] == ["staff"]

    assert_skipped(
        environment, run_repair(only="documents"), dict.fromkeys(documents, Reason.WIDENS_ACCESS)
    )


def test_undo_skips_archived_update(create_environment):
    environment = create_small_environment(create_environment, api_version="january")
    update = get_last_id(environment, "RecentActivity")
    environment.eagle.update_record(update, status="archived")

    assert_skipped(environment, run_repair(), {update: Reason.WIDENS_ACCESS})


def test_undo_restores_update_that_keeps_notify_claim(environment):
    update = get_last_id(environment, "RecentActivity")
    environment.eagle.update_record(
        update, pinned=not environment.eagle.get_record(update).get("pinned")
    )
    original = get_content(environment)

    assert run_undo(run_repair()).result.exit_code == 0
    assert get_content(environment) == original


def test_undo_skips_comment_whose_author_became_anonymous(environment):
    comment = environment.list_published("Comment", isAnonymous=False)[0]["_id"]
    environment.eagle.update_record(comment, isAnonymous=True)

    assert_skipped(environment, run_repair(), {comment: Reason.REVEALS_AUTHOR})


def test_undo_skips_move_under_narrowed_project(environment):
    document, old_project = reparent_document(environment)
    run_id = run_repair()
    environment.push_record(old_project, read=PRIVATE)

    assert_skipped(environment, run_id, {document: Reason.WIDER_THAN_PARENT})


def test_move_back_with_concurrent_project_narrowing_is_rolled_back(environment):
    document, old_project = reparent_document(environment)
    run_id = run_repair()
    narrow_parent = call_once_for(
        document, lambda: environment.push_record(old_project, read=PRIVATE)
    )

    run = run_undo(run_id, store=SpyStore(environment.store, before=narrow_parent))

    assert get_skip_reasons(run) == {document: Reason.WIDER_THAN_PARENT}
    assert environment.get_row("documents", document)["projectId"] == "1"


def test_undo_skips_move_under_missing_parent(environment):
    document = get_last_id(environment, "Document")
    environment.edit_row("documents", document, projectId=None)

    expected = {document: Reason.PARENT_MISSING}
    assert_skipped(environment, run_repair(), expected)


@pytest.mark.parametrize(
    ("outcome", "reason"),
    [
        (WriteResult("conflict"), Reason.WRITE_CONFLICT),
        (WriteResult("failed", reason="too large"), Reason.WRITE_REJECTED),
    ],
)
def test_undo_lists_failed_write(environment, outcome, reason):
    organization = get_last_id(environment, "Organization")
    environment.eagle.update_record(organization, city="Smithers")
    failing_store = SpyStore(environment.store)
    failing_store.write_batch = lambda container, partition, writes: [outcome] * len(writes)

    run = run_undo(run_repair(), store=failing_store)

    assert get_skip_reasons(run) == {organization: reason}
    assert run.findings["detail"][0].endswith(outcome.reason)
    assert run.result.exit_code == 3


@pytest.mark.parametrize("live", [False, True])
def test_undo_of_run_without_writes_is_clean(environment, live):
    run_id = Repair.run(live=live).result.run

    result = run_undo(run_id).result

    assert result.verdict == f"Nothing to undo. Run {run_id} wrote nothing."
    assert result.exit_code == 0


@pytest.fixture
def journal(environment):
    """The journal of a repair of the id collision. As in opslib 0.1.0, the run has no manifest."""
    environment.inject_id_collision()
    directory = Repair.run(live=True).folder
    directory.manifest_file.unlink()
    return directory.journal_file


def test_undo_with_other_mirror_exits_2(journal, create_environment):
    other = create_small_environment(create_environment)
    before = other.take_snapshot()

    with pytest.raises(UsageError, match=r"wrote to .*mirror-0.*names .*mirror-1"):
        run_undo(str(journal.parent))
    assert other.take_snapshot() == before


def test_undo_with_missing_journal_fails(journal):
    journal.unlink()

    with pytest.raises(OpsError, match=r"wrote to the mirror, but .* is missing"):
        run_undo(journal.parent.name)


def test_undo_of_repush_exits_2(journal):
    journal.unlink()
    result = journal.with_name("result.json")
    result.write_text(json.dumps(json.loads(result.read_text()) | {"job": "repush", "counts": {}}))

    with pytest.raises(UsageError, match="is a repush"):
        run_undo(journal.parent.name)


def test_undo_of_unknown_run_exits_2(environment):
    with pytest.raises(UsageError, match='No run named "yesterday"'):
        run_undo("yesterday")


@pytest.mark.parametrize(
    "line",
    [
        "{oops",
        "[]",
        '{"kind": "comments"}',
        '{"kind": "users", "key": "a", "before": [], "after": []}',
        '{"kind": "comments", "key": "a", "before": [{}], "after": []}',
    ],
)
def test_undo_with_corrupt_journal_writes_nothing(environment, journal, line):
    journal.write_text(f"{journal.read_text()}{line}\n")
    before = environment.take_snapshot()

    with pytest.raises(OpsError, match="corrupt at line 8"):
        run_undo(journal.parent.name)
    assert environment.take_snapshot() == before


def test_undo_with_later_journal_format_fails(journal):
    journal.write_text(journal.read_text().replace('"format":1', '"format":2'))

    with pytest.raises(OpsError, match="a later opslib wrote it"):
        run_undo(journal.parent.name)


def test_undo_of_killed_run_ignores_partial_last_line(journal):
    journal.write_text(journal.read_text() + '{"kind": "comm')
    result = journal.with_name("result.json")
    result.write_text(json.dumps(json.loads(result.read_text()) | {"status": "running"}))

    assert run_undo(journal.parent.name).result.exit_code == 0


def test_undo_command_needs_only_mirror_and_saves_no_comment_text(
    environment, journal, monkeypatch, capfd
):
    monkeypatch.delenv("EAGLE_API_BASE")
    _, comments = get_period_and_comments(environment, 0)
    private = [
        environment.eagle.get_record(key)[field]
        for key in comments
        for field in ("author", "comment")
    ]
    environment.edit_row("documents", environment.list_published("Document")[0]["_id"], pageCount=9)

    exit_code = main(["undo", journal.parent.name, "--live"])

    stdout, stderr = capfd.readouterr()
    assert exit_code == 3, stderr
    assert "Undid 3 comments, 1 comment period and 1 document." in stdout
    assert "Left unresolved: 1 document" in stdout
    [directory] = Path("runs").glob("*-undo-*")
    files = {path.name: path.read_text() for path in directory.iterdir()}
    assert any(value in files["journal.jsonl"] for value in private)
    del files["journal.jsonl"]
    assert sorted(files) == [
        "diffs.csv",
        "findings.csv",
        "manifest.json",
        "report.html",
        "result.json",
        "undo.ipynb",
    ]
    shared = "".join((stdout, stderr, *files.values()))
    assert "it has changed since the run" in files["report.html"]
    assert not any(value in shared for value in private)


@pytest.mark.parametrize(
    ("schema", "container", "field"),
    [
        ("Comment", "comments", "comment"),
        ("Document", "documents", "displayName"),
        ("Document", "documents", "description"),
        ("RecentActivity", "updates", "headline"),
        ("RecentActivity", "updates", "content"),
        ("CommentPeriod", "commentPeriods", "instructions"),
    ],
)
@pytest.mark.full_report
def test_undo_of_redaction_needs_allow_widen(environment, schema, container, field):
    key = get_last_id(environment, schema)
    environment.eagle.update_record(key, **{field: "Call Ann at 12 Elm Street"})
    run_repair()
    environment.eagle.update_record(key, **{field: "Call [redacted]"})
    run_id = run_repair()

    assert_skipped(environment, run_id, {key: Reason.REPUBLISHES_TEXT})
    [directory] = Path("runs").glob("*-undo-*")
    assert not any("Elm Street" in path.read_text() for path in directory.iterdir())
    assert run_undo(run_id, allow_widen=True).result.exit_code == 0
    assert environment.get_row(container, key)[field] == "Call Ann at 12 Elm Street"


def test_undo_of_replaced_file_needs_allow_widen(environment):
    document = get_last_id(environment, "Document")
    environment.eagle.update_record(document, internalURL="redacted/copy.pdf")

    assert_skipped(environment, run_repair(), {document: Reason.REPUBLISHES_TEXT})


def test_undo_of_appended_text_needs_no_flag(environment):
    comment = environment.list_published("Comment")[-1]
    original = get_content(environment)
    environment.eagle.update_record(comment["_id"], comment=comment["comment"] + " Thank you.")

    assert run_undo(run_repair()).result.exit_code == 0
    assert get_content(environment) == original


def hide_project(environment):
    """Unpublish a project that has comments, and repair. Return its key and the run's name."""
    period, _ = get_period_and_comments(environment, 2)
    project = environment.eagle.get_record(period)["project"]
    environment.eagle.update_record(project, read=PRIVATE)
    return project, run_repair(hide_unpublished=True)


@pytest.mark.parametrize("store", ["sqlite", "cosmos"])
def test_undo_of_hide_with_allow_widen_restores_parents_first(create_environment, store):
    environment = create_small_environment(create_environment, store)
    original = get_content(environment)
    _, run_id = hide_project(environment)
    containers = []

    dry_run = Undo.run(run_id=run_id, allow_widen=True)
    spy_store = SpyStore(environment.store, before=lambda name, _: containers.append(name))
    run = run_undo(run_id, allow_widen=True, store=spy_store)

    assert set(dry_run.plan().changes["visibility"]) == {"becomes public"}
    assert get_commands(dry_run) == [f"opslib undo {run_id} --allow-widen --live"]
    assert (run.result.exit_code, run.result.counts) == (0, dry_run.result.counts)
    assert containers[:3] == ["projects", "commentPeriods", "comments"]
    assert get_content(environment) == original


def test_undo_of_hide_with_restricted_project_keeps_descendants_hidden(environment):
    project, run_id = hide_project(environment)
    row_id = environment.get_project_row(project)["id"]
    environment.edit_row("projects", row_id, levelHeldAt="2026-01-01T00:00:00.000Z")
    before = environment.take_snapshot()

    dry_run = Undo.run(run_id=run_id, allow_widen=True)
    run = run_undo(run_id, allow_widen=True)

    assert dry_run.plan().changes.empty
    assert set(get_skip_reasons(run).values()) == {
        Reason.MODIFIED_SINCE_RUN,
        Reason.WIDER_THAN_PARENT,
    }
    assert environment.take_snapshot() == before


def test_widened_row_with_concurrent_parent_narrowing_is_rolled_back(environment):
    document = environment.list_published("Document")[-1]
    key, project = document["_id"], document["project"]
    environment.eagle.update_record(key, read=PRIVATE)
    run_id = run_repair(hide_unpublished=True)
    row_id = environment.get_project_row(project)["id"]
    narrow = call_once_for(key, lambda: environment.edit_row("projects", row_id, read=["staff"]))

    run = run_undo(run_id, allow_widen=True, store=SpyStore(environment.store, before=narrow))

    assert get_skip_reasons(run) == {key: Reason.WIDER_THAN_PARENT}
    assert environment.get_row("documents", key)["read"] == ["staff"]


def test_undo_of_hide_restores_row_that_demi_owns(environment):
    period, _ = get_period_and_comments(environment, 2)
    owned = {"id": "engage-1", "eagleId": None, "sourceSystem": "engage"}
    sources = {"sources": {"engage": {"read": PUBLIC}}}
    environment.add_row(
        "commentPeriods", environment.get_row("commentPeriods", period) | owned | sources
    )
    original = get_content(environment)
    _, run_id = hide_project(environment)
    assert environment.get_row("commentPeriods", "engage-1")["read"] == ["staff"]

    assert run_undo(run_id, allow_widen=True).result.exit_code == 0
    assert get_content(environment) == original


def test_undo_of_restored_project_skips_it_if_child_stays_public(environment):
    project, _ = hide_project(environment)
    environment.eagle.update_record(project, read=PUBLIC)
    run_id = run_repair()
    document = environment.list_published("Document", project=project)[0]["_id"]
    environment.push_record(document, description="Newer")

    assert get_skip_reasons(run_undo(run_id))[project] is Reason.CHILD_CONFLICT
    assert "public" in environment.get_project_row(project)["read"]


def test_undo_with_id_restores_only_that_record_and_records_diffs(environment):
    first, second = (record["_id"] for record in environment.list_published("Organization"))
    city = environment.get_row("lists", first)["city"]
    for key in (first, second):
        environment.eagle.update_record(key, city="Smithers")
    run_id = run_repair()

    run = run_undo(run_id, id=first.upper(), reason="ticket 7")

    assert [environment.get_row("lists", key)["city"] for key in (first, second)] == [
        city,
        "Smithers",
    ]
    expected_diffs = [["organizations", first, "city", city, "Smithers"]]
    assert run.plan().diffs.to_numpy().tolist() == expected_diffs
    assert f"{first},city,{city},Smithers" in run.folder.diffs_file.read_text()
    assert run.result.related_runs == {"undoes": run_id}
    assert run.result.parameters["reason"] == "ticket 7"


def test_undo_with_track_id_restores_project_with_descendants(environment):
    organization = get_last_id(environment, "Organization")
    environment.eagle.update_record(organization, read=PRIVATE)
    original = get_content(environment)
    project, run_id = hide_project(environment)

    run = run_undo(run_id, id=environment.get_project_row(project)["id"], allow_widen=True)

    restored = get_content(environment)
    assert run.result.exit_code == 0
    assert [key for (*_, key), row in original.items() if row not in restored.values()] == [
        organization
    ]


def test_undo_with_comment_id_skips_it_if_period_stays_moved(environment, journal):
    period, comments = get_period_and_comments(environment, 0)

    run = run_undo(journal.parent.name, id=comments[0])

    assert get_skip_reasons(run) == {comments[0]: Reason.PARENT_SKIPPED}
    counts = run_undo(journal.parent.name, id=period).result.counts
    assert {kind: counters["written"] for kind, counters in counts.items()} == {
        "comments": 3,
        "commentPeriods": 1,
    }


def test_undo_with_id_not_in_journal_exits_2(journal):
    with pytest.raises(UsageError, match=f"no entry for {'ab' * 12}"):
        run_undo(journal.parent.name, id="ab" * 12)


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("ends_with_newline", [True, False])
def test_undo_with_truncated_journal_writes_nothing(environment, has_manifest, ends_with_newline):
    environment.inject_id_collision()
    directory = Repair.run(live=True).folder
    content = directory.journal_file.read_bytes()
    end = content.index(b"\n", len(content) // 2) + ends_with_newline
    directory.journal_file.write_bytes(content[:end])
    if not has_manifest:
        directory.manifest_file.unlink()
    before = environment.take_snapshot()

    with pytest.raises(OpsError, match="manifest" if has_manifest else "is truncated"):
        run_undo(directory.path.name)
    assert environment.take_snapshot() == before


@pytest.mark.parametrize("damage", ["truncated", "missing"])
def test_undo_with_corrupt_result_uses_journal(environment, damage):
    environment.inject_id_collision()
    original = get_content(environment)
    directory = Repair.run(live=True).folder
    directory.result_file.write_text('{"format": 1, "job": "rep')
    if damage == "missing":
        directory.result_file.unlink()

    assert run_undo(directory.path.name).result.exit_code == 0
    assert get_content(environment) == original


def test_undo_without_run_id_lists_runs_that_wrote(journal, monkeypatch):
    Repair.run()
    monkeypatch.delenv("COSMOS_ENDPOINT")

    run = Undo.run()

    assert run.plan().tables["Live runs"][["run_id", "writes"]].to_numpy().tolist() == [
        [journal.parent.name, 6]
    ]
    assert (run.result.exit_code, get_commands(run)) == (0, [])
    with pytest.raises(UsageError, match="Name the run"):
        Undo.run(live=True)


def get_public_texts(environment):
    fields = ("displayName", "description", "comment", "instructions", "headline", "content")
    return {
        (row["id"], field, row[field])
        for (container, *_), row in environment.take_snapshot().items()
        for field in fields
        if container != "chunks" and "public" in row["read"] and row.get(field)
    }


@pytest.mark.parametrize("seed", range(5))
def test_default_undo_after_random_edits_publishes_nothing_new(environment, seed):
    generator = random.Random(seed)
    fields = {"Document": "description", "Comment": "comment", "CommentPeriod": "instructions"}
    for schema, field in fields.items():
        for record in generator.sample(environment.list_published(schema), 3):
            edit = generator.choice([{"read": PRIVATE}, {field: "[redacted]"}, {field: ""}])
            environment.eagle.update_record(record["_id"], **edit)
    run_id = run_repair(hide_unpublished=True)
    public_texts = get_public_texts(environment)

    run = run_undo(run_id)

    assert get_skip_reasons(run)
    assert get_public_texts(environment) <= public_texts
