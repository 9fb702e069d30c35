import os
import secrets
import time
from contextlib import ExitStack, closing, suppress

import pytest
from pymongo import MongoClient

from opslib import Doctor, OpsError, UsageError
from opslib.cli import main
from opslib.common.clock import Clock
from opslib.demi.store import WriteOperation, open_store
from opslib.jobs.doctor.checks import Check
from opslib.model.comparison import MASKED
from opslib.model.kinds import CONTAINERS, KINDS
from opslib.runs.directory import RunDirectory, get_runs_root
from opslib.runs.pairing import Pairing, save_pairing
from opslib.sandbox.corpus import generate_corpus
from opslib.sandbox.environment import open_sandbox
from opslib.sandbox.mongod import convert_to_bson
from opslib.sandbox.rate_limit import FixedWindowLimiter
from opslib.sandbox.seed import load_rows
from opslib.sandbox.wsgi_server import serve_app
from opslib.settings import MirrorSettings
from tests.support import fake_demi
from tests.support.clock import FakeClock
from tests.support.environment import PUBLIC, SMALL
from tests.support.fake_gateway import KEY, FakeGateway
from tests.support.servers import cosmos, faults
from tests.support.servers.faults import ALWAYS, return_status, run_fault_proxy

PERIOD, COMMENT = "5faf0000000000000000000a", "5fba0000000000000000000a"
TEXT, AUTHOR = "The river floods every spring", "Example Author"


@pytest.fixture
def sandbox():
    with open_sandbox() as sandbox, sandbox.patch_environment():
        del os.environ["DEMI_PUBLIC_BASE"]  # the takedown's tests cover that check
        yield sandbox


@pytest.fixture
def eagle(sandbox):
    """A proxy in front of the sandbox's Eagle."""
    with run_fault_proxy(os.environ["EAGLE_API_BASE"]) as proxy:
        os.environ["EAGLE_API_BASE"] = proxy.url
        yield proxy


@pytest.fixture
def mirror(sandbox, cosmos_server):
    """A proxy in front of a Cosmos mirror that stores only projects. It has a `store` too."""
    with ExitStack() as stack:
        os.environ.update(stack.enter_context(cosmos.create_scratch_database(cosmos_server)))
        store = stack.enter_context(closing(open_store(MirrorSettings.load(), Clock())))
        load_rows(store, (("projects", row) for row in sandbox.store.scan_rows("projects")))
        proxy = stack.enter_context(run_fault_proxy(cosmos_server))
        os.environ["COSMOS_ENDPOINT"], proxy.store = proxy.url, store
        yield proxy


def get_check_key(result):
    """`comments` is both a dataset and a container."""
    if (result.check, result.subject) == (Check.DATASET, "comments"):
        return result.check, result.subject
    return result.subject or result.check


def run_doctor(**parameters):
    """Return a finished run, whatever its exit code."""
    run = Doctor.start(clock=FakeClock(), **parameters)
    views = [run.check_settings(), run.check_eagle(), run.check_mirror(), run.check_repush()]
    run.checks = {get_check_key(each): each for view in views for each in view.results}
    run.rules = run.check_rules()
    with suppress(OpsError):
        run.finish()
    return run


def list_checks(run, state):
    """Return the key of each result in `state`."""
    return [key for key, result in run.checks.items() if result.state == state]


def get_mismatches(run):
    return {(row.kind, row.detail) for row in run.findings.itertuples()}


def build_pushed_row(record, **fields):
    """Return the fields that DEMI's push stores for every kind."""
    return {
        "id": record["_id"],
        "eagleId": record["_id"],
        "sourceSystem": "eagle",
        "read": PUBLIC,
        "isPublished": True,
        "eaglePushedAt": time.time() * 1000,
        "sources": {"eagle": {"read": ["public"], **record}},
        **fields,
    }


def get_project_row(store):
    return store.get_rows("projects", ["1"])[0]


def store_period(store, record=None, **fields):
    raw = {
        "_id": PERIOD,
        "project": get_project_row(store)["eagleId"],
        "instructions": "<b>Read</b>",
    }
    row = build_pushed_row(raw | (record or {}), projectId="1", instructions="<b>Read</b>") | fields
    load_rows(store, [("commentPeriods", row)])


def store_comment(store, **fields):
    raw = {"_id": COMMENT, "period": PERIOD, "comment": TEXT, "author": AUTHOR, "eaoNotes": TEXT}
    row = build_pushed_row(
        raw, periodId=PERIOD, projectId="1", comment=TEXT, author=AUTHOR, isAnonymous=True
    )
    load_rows(store, [("comments", row | fields)])


def read_all_rows(store):
    return [list(store.scan_rows(container)) for container in CONTAINERS]


def test_healthy_environment_passes_and_is_not_modified(sandbox):
    handler = fake_demi.FakePushHandler(sandbox.store, Clock())
    pushable = [kind for kind in KINDS.values() if kind.push_kind]
    for kind in pushable:
        for record in sandbox.collection.list_records(kind.dataset or "Comment")[:3]:
            assert handler.push_record(sandbox.collection, record["_id"]).status == 200
    before = read_all_rows(sandbox.store)
    run = run_doctor()
    assert (run.result.exit_code, list_checks(run, "problem"), list_checks(run, "warning")) == (
        0,
        [],
        [],
    )
    expected_counts = {k.name: 3 for k in pushable} | {"notifications": 2}  # DEMI owns the third
    assert run.result.counts == {
        name: {"tested": count, "agree": count, "differ": 0}
        for name, count in expected_counts.items()
    }
    assert run.checks["Document"].detail == "300 published"
    assert "200;w=60" in run.checks[Check.RATE_LIMIT].detail
    assert list_checks(run, "skipped") == [Check.PUBLIC_SITE, Check.MONGODB]
    assert run.result.cost.eagle_requests <= 10
    assert read_all_rows(sandbox.store) == before


def test_rows_written_by_opslib_are_not_sampled(sandbox):
    store_period(sandbox.store, instructions="Rewritten since", eaglePushedAt=1000)
    result = Doctor.run().result
    assert result.exit_code == 0
    assert {counters["tested"] for counters in result.counts.values()} == {0}


def test_pushed_rows_agree_in_every_field(sandbox):
    store_period(sandbox.store)
    store_comment(sandbox.store)
    table = run_doctor().rules.tables["Agreement by field"].set_index(["kind", "field"])
    for field in ("read", "projectId", "periodId", "comment", "isAnonymous"):
        assert table.loc["comments", field][["agree", "differ"]].tolist() == [1, 0]
    assert table.differ.sum() == 0


@pytest.mark.parametrize(
    ("record", "fields", "expected"),
    [
        ({}, {"instructions": "Read"}, ["instructions", "(4 characters)", "(11 characters)"]),
        ({}, {"read": ["staff"]}, ["read", '["staff"]', '["staff","idir","public"]']),
        ({}, {"projectId": "2"}, ["projectId", "2", "1"]),
        ({"venue": "Hall"}, {"venue": "Hall"}, ["venue", "(4 characters)", ""]),
        (
            {"read": ["staff"]},
            {"read": ["staff"], "commentTip": "T"},
            ["commentTip", MASKED, ""],
        ),
    ],
    ids=["content", "access", "parent", "newly mapped", "not public"],
)
def test_changed_demi_rule_exits_3(sandbox, record, fields, expected):
    store_period(sandbox.store, record, **fields)
    run = run_doctor()
    [row] = run.rules.tables["Disagreements"][["field", "DEMI", "our rules"]].to_numpy().tolist()
    assert (run.result.exit_code, row) == (3, expected)
    assert f"commentPeriods: tested=1 agree=0 differ=1 ({expected[0]})" in run.result.summary[-1]
    assert PERIOD in run.folder.findings_file.read_text()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, set()),
        ({"displayNameSort": "item 2"}, {("documents", "displayNameSort")}),
        ({"isDeleted": True}, {("documents", "read")}),
        ({"read": ["staff"], "levelHeldAt": "2026-01-01"}, set()),
        ({"read": ["compliance"], "sealedAt": "2026-01-01"}, set()),
    ],
)
def test_document_is_tested_on_its_stored_fields(sandbox, fields, expected):
    row = build_pushed_row({"_id": PERIOD}, projectId="1", displayName="Item 2", ownRead=["public"])
    del row["sources"]
    load_rows(
        sandbox.store, [("documents", row | {"displayNameSort": "item 000000000002"} | fields)]
    )
    assert get_mismatches(run_doctor()) == expected


def test_parent_changed_after_push_is_no_mismatch(sandbox):
    store_period(sandbox.store)
    later = Clock(speed=10**6)
    with closing(open_store(MirrorSettings.load(), later)) as store:
        narrow = WriteOperation("patch", "1", {"read": ["staff"]}, get_project_row(store)["_etag"])
        store.write_batch("projects", "1", [narrow])
    assert run_doctor().result.exit_code == 0


def test_unknown_stored_field_is_warning(sandbox):
    store_period(sandbox.store, searchBoost=2)
    result = run_doctor().result
    assert result.exit_code == 0
    assert any("warning" in line and "lacks: searchBoost." in line for line in result.summary)


def test_doctor_without_settings_exits_2():
    with pytest.raises(UsageError, match=r"(?s)EAGLE_API_BASE is not set.*COSMOS_ENDPOINT is not"):
        Doctor.run()


@pytest.mark.parametrize("sample", [0, -1, 10**6])
def test_sample_out_of_range_exits_2(sandbox, sample):
    with pytest.raises(UsageError, match="Invalid sample"):
        Doctor.run(sample=sample)


def test_doctor_reports_every_problem_in_one_run(sandbox):
    store_period(sandbox.store, instructions="Read")
    os.environ["EAGLE_API_BASE"] = os.environ["EAGLE_API_BASE"].removesuffix("/public")
    os.environ.update(DEMI_API_BASE="", MONGODB_DATABASE="epic")
    run = run_doctor()
    assert list_checks(run, "problem") == [Check.SOURCE_SETTINGS, Check.MONGODB, Check.GATEWAY]
    summary = "\n".join(run.result.summary)
    for cause in ("end in /api/public", "MONGODB_SERVICE_HOST is not", "DEMI_API_BASE is not"):
        assert cause in summary
    assert (run.result.exit_code, get_mismatches(run)) == (2, {("commentPeriods", "instructions")})
    assert PERIOD in run.folder.findings_file.read_text()


def test_unavailable_eagle_skips_its_other_checks(eagle):
    eagle.add_fault(faults.html, times=ALWAYS)
    run = run_doctor()
    assert (run.result.exit_code, len(eagle.requests)) == (1, 2 * 3)
    assert "not JSON" in run.checks["Project"].detail
    assert set(CONTAINERS) <= set(list_checks(run, "ok"))


def test_each_invalid_eagle_response_is_reported(eagle):
    eagle.add_fault(return_status(500), when=lambda r: "=Organization" in str(r.url), times=ALWAYS)
    uncounted = faults.add_headers({"x-total-count": None})
    eagle.add_fault(
        uncounted, when=lambda request: request.url.path.endswith("comment"), times=ALWAYS
    )
    assert list_checks(run_doctor(), "problem") == ["Organization", (Check.DATASET, "comments")]


@pytest.mark.parametrize(
    ("fault", "times", "warning"),
    [
        (return_status(429, {"retry-after": "1"}), 1, Check.RATE_LIMIT),
        (
            faults.add_headers({"ratelimit": None, "ratelimit-policy": None}),
            ALWAYS,
            Check.RATE_LIMIT,
        ),
        (faults.add_headers({"date": "Thu, 01 Jan 2015 00:00:00 GMT"}), ALWAYS, Check.CLOCK),
        (return_status(200, body=b'[{"searchResults": [], "meta": []}]'), 1, "Project"),
    ],
)
def test_degraded_eagle_is_warning(eagle, fault, times, warning):
    eagle.add_fault(fault, times=times)
    run = run_doctor()
    assert (run.result.exit_code, list_checks(run, "warning")) == (0, [warning])


def test_mirror_of_other_environment_exits_2():
    with open_sandbox(seeded=()) as sandbox, sandbox.patch_environment():
        run = run_doctor()
    assert run.result.exit_code == 2
    assert "different environments" in run.checks[Check.PROJECT_COVERAGE].detail


def test_missing_container_and_wrong_partition_key_are_reported(mirror, cosmos_server):
    with cosmos.connect_client(cosmos_server) as client:
        database = client.get_database_client(os.environ["COSMOS_NOSQL_DATABASE"])
        for name in ("updates", "chunks"):
            database.delete_container(name)
        database.create_container("chunks", cosmos.PartitionKey("/id"))
    store_period(mirror.store)
    run = run_doctor()
    assert list_checks(run, "problem") == ["updates", "chunks"]
    assert "by /id, and opslib expects /documentId" in run.checks["chunks"].detail
    assert run.result.counts["commentPeriods"]["agree"] == 1


def test_forbidden_mirror_is_reported_and_eagle_is_checked(mirror):
    mirror.add_fault(return_status(403), when=faults.is_page, times=ALWAYS)
    run = run_doctor()
    assert (run.result.exit_code, run.checks[Check.RATE_LIMIT].state) == (1, "ok")
    assert "data role" in run.checks["projects"].detail


def test_sample_reads_bounded_rows_and_writes_none(mirror, cosmos_server):
    row = {"projectId": "1", "sourceSystem": "eagle", "read": PUBLIC}
    row["eaglePushedAt"] = time.time() * 1000
    load_rows(mirror.store, (("documents", {"id": str(n), **row}) for n in range(3000)))
    before = cosmos.get_cosmos_stats(cosmos_server)["containers"]["documents"]["rowsRead"]
    assert run_doctor(sample=20).result.counts["documents"]["tested"] == 20
    after = cosmos.get_cosmos_stats(cosmos_server)["containers"]["documents"]["rowsRead"]
    assert after - before <= 102  # five times the sample, the probe, and the count of owned rows
    others = [r for r in mirror.requests if not (faults.is_page(r) or faults.is_count(r))]
    assert {request.method for request in others} == {"GET"}


@pytest.mark.parametrize(
    ("database", "key", "problems"),
    [("doctor", "right-key", []), ("doktor", "wrong-key", [Check.MONGODB, Check.GATEWAY])],
)
def test_repush_systems_are_checked_without_push(sandbox, mongod, database, key, problems):
    with MongoClient(mongod) as client:
        client.doctor.epic.insert_one({"_schemaName": "List"})
    handler = fake_demi.FakePushHandler(sandbox.store, Clock())
    app = fake_demi.create_app(handler, key="right-key", limiter=FixedWindowLimiter())
    with serve_app(app) as url, run_fault_proxy(url) as gateway:
        os.environ.update(MONGODB_URI=mongod, MONGODB_DATABASE=database)
        os.environ.update(DEMI_API_BASE=gateway.url, DEMI_APIM_KEY=key)
        run = run_doctor()
    assert list_checks(run, "problem") == problems
    assert [request.method for request in gateway.requests] == ["GET"]


def test_doctor_command_saves_no_comment_text_or_author(sandbox, capfd):
    store_period(sandbox.store)
    store_comment(sandbox.store, comment=f"{TEXT}!", author=None, eaoStatus=AUTHOR, eaoNotes=TEXT)
    exit_code = main(["doctor", "--sample", "150"])
    stdout, stderr = capfd.readouterr()
    assert exit_code == 3, stdout + stderr
    assert "The rules disagree with DEMI on 1 of 2 pushed rows." in stdout
    [directory] = get_runs_root().glob("*-doctor-*")
    assert "eaoStatus" in RunDirectory(directory).report_file.read_text()
    saved = "".join(path.read_text() for path in directory.iterdir()) + stdout + stderr
    assert TEXT not in saved
    assert AUTHOR not in saved


@pytest.mark.parametrize(
    ("record", "fields", "exit_code"),
    [
        ({}, {}, 0),
        ({}, {"vettingRoles": []}, 0),
        ({"read": ["inspector"]}, {"read": ["team"]}, 0),
        ({"read": ["inspector"]}, {"read": ["inspector"]}, 0),
        ({"read": ["inspector"]}, {"read": ["staff"]}, 3),
        ({"read": []}, {"read": ["staff"]}, 0),
        ({"read": []}, {"read": ["sysadmin"]}, 0),
    ],
)
def test_period_row_agrees_only_if_a_demi_version_stores_it(environment, record, fields, exit_code):
    store_period(environment.store, record, **fields)

    assert run_doctor().result.exit_code == exit_code


@pytest.mark.parametrize("has_project_roles", [False, True])
def test_legacy_update_row_agrees_only_with_project_roles(environment, has_project_roles):
    project = get_project_row(environment.store)
    content = {"status": "published", "publishDate": "2020-01-01T00:00:00.000Z"}
    record = {"_id": PERIOD, "project": project["eagleId"], "read": [], **content}
    read = project["read"] if has_project_roles else []
    row = build_pushed_row(record, projectId=project["eagleId"], read=read, **content)
    environment.add_row("updates", row | {"complianceAndEnforcement": False})

    assert get_mismatches(run_doctor()) == (set() if has_project_roles else {("updates", "read")})


def test_owned_rows_are_counted_by_kind(environment):
    environment.add_row(
        "commentPeriods", {"id": "engage-1", "projectId": "1", "sourceSystem": "engage"}
    )
    environment.add_row("lists", {"id": "a", "kind": "Organization", "sourceSystem": "demi"})
    environment.edit_row("projects", "2", demiOwnedAt="2026-11-01T00:00:00.000Z")

    run = run_doctor()

    table = run.rules.tables["Rows that DEMI owns"].query("DEMI + ENGAGE > 0")
    assert table.to_numpy().tolist() == [
        ["projects", 1, 0],
        ["organizations", 1, 0],
        ["commentPeriods", 0, 1],
    ]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({}, set()), ({"sortOrder": 4}, {"sortOrder"}), ({"uploadSha256": "cd"}, {"uploadSha256"})],
)
def test_new_document_fields_are_compared_with_eagle(environment, fields, expected):
    document = environment.list_published("Document")[-1]["_id"]
    environment.push_record(document, sortOrder=3, internalOriginalSha256="ab")
    environment.edit_row("documents", document, **fields)

    run = run_doctor()

    assert {detail for _, detail in get_mismatches(run)} == expected


@pytest.fixture
def mongodb_settings(mongod, monkeypatch):
    """Set MONGODB_URI to a database with the records of `environment`."""
    database = f"doctor{secrets.token_hex(4)}"
    with MongoClient(mongod) as client:
        client[database].epic.insert_many(map(convert_to_bson, generate_corpus(SMALL, 0)))
        monkeypatch.setenv("MONGODB_URI", f"{mongod}/{database}")
        yield
        client.drop_database(database)


def test_host_with_only_mongodb_and_gateway_passes_until_paired_elsewhere(
    mongodb_settings, monkeypatch
):
    with serve_app(FakeGateway().app) as url:
        monkeypatch.setenv("DEMI_API_BASE", url)
        monkeypatch.setenv("DEMI_APIM_KEY", KEY)
        run = run_doctor()
        save_pairing(Pairing(target=url, source_name="mongodb", source_identity="other", run="a"))
        paired_run = run_doctor()

    assert run.result.exit_code == 0
    assert list_checks(run, "ok") == [Check.MONGODB, Check.GATEWAY, Check.GATEWAY_PAIRING]
    assert (paired_run.result.exit_code, list_checks(paired_run, "problem")) == (
        2,
        [Check.GATEWAY_PAIRING],
    )


def test_doctor_with_mongodb_source_needs_no_api(environment, mongodb_settings, monkeypatch):
    monkeypatch.setenv("OPSLIB_SOURCE", "mongodb")
    monkeypatch.delenv("EAGLE_API_BASE")

    run = run_doctor()

    assert (run.result.exit_code, list_checks(run, "warning"), environment.requests) == (0, [], [])
    assert run.checks["Document"].detail == "60 published"
    assert run.checks[Check.PROJECT_COVERAGE].state == "ok"
