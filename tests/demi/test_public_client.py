import socket
from contextlib import ExitStack, closing

import pytest

from opslib.demi.public_client import open_public_client
from opslib.demi.rows import RowReader
from opslib.demi.sqlite import SqliteStore
from opslib.errors import ReadError, UsageError
from opslib.model.kinds import COMMENTS, DOCUMENTS, KINDS, PROJECTS
from opslib.model.values import ABSENT
from tests.support.clock import FakeClock
from tests.support.environment import PRIVATE, PUBLIC, SyncEnvironment, import_rows
from tests.support.public_api import serve_public_api

ROUTE_NAMES = {
    *(f"{name} by id" for name in KINDS),
    *("documents file", "documents search", "projects search"),
}


def build_row(kind, number):
    row_id = f"{kind.name}-{number}"
    dates = dict.fromkeys(("dateAdded", "dateStarted", "notificationReceivedDate"), "2020-01-01")
    return {
        **dates,
        **kind.constants,
        "id": row_id,
        "eagleId": f"{number:024x}" if kind is PROJECTS else row_id,
        "read": PUBLIC,
        "name": f"Quarry {number}",
        "commentId": number,
        "projectId": "projects-1",
        "periodId": "commentPeriods-1",
        "s3Key": f"files/{number}.pdf",
    }


class Mirror(SyncEnvironment):
    """Three public rows of each kind, which a test serves as `api` and checks with `client`."""

    def __init__(self, store):
        super().__init__([], None, store, [])
        self.clock = FakeClock()
        self.api = self.client = None
        for kind in KINDS.values():
            self.add_rows(kind, range(3))

    def add_rows(self, kind, numbers, **fields):
        rows = [build_row(kind, number) | fields for number in numbers]
        import_rows(self.store, ((kind.container, row) for row in rows))
        return [(kind, row) for row in rows]

    def hide_row(self, kind, number=0, **fields):
        self.edit_row(kind.container, f"{kind.name}-{number}", **{"read": PRIVATE} | fields)
        return kind, self.get_row(kind.container, f"{kind.name}-{number}")

    def get_answers(self, *rows, **options):
        return [probe.answer for probe in self.client.check_rows(rows, **options).probes]


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    with ExitStack() as stack:
        store = stack.enter_context(closing(SqliteStore.create(tmp_path / "mirror.sqlite")))
        mirror = Mirror(store)
        mirror.api = stack.enter_context(serve_public_api(store, monkeypatch))
        mirror.client = open_public_client(mirror.clock, RowReader(store))
        stack.callback(mirror.client.close)
        yield mirror


def build_search_page(*hit_ids, total=None, **metadata):
    metadata["searchResultsTotal"] = total or len(hit_ids)
    return [{"searchResults": [{"_id": hit_id} for hit_id in hit_ids], "meta": [metadata]}]


def test_open_public_client_without_variable_returns_none():
    assert open_public_client(FakeClock(), None) is None


@pytest.mark.parametrize(
    "url", ["127.0.0.1/api", "http://me:hunter2@127.0.0.1/api", "http://127.0.0.1/demi-search/"]
)
def test_open_public_client_rejects_invalid_url(monkeypatch, url):
    monkeypatch.setenv("DEMI_PUBLIC_BASE", url)
    with pytest.raises(UsageError, match="DEMI_PUBLIC_BASE is invalid") as caught:
        open_public_client(FakeClock(), None)
    assert "hunter2" not in str(caught.value)


def test_check_rows_follows_rows_then_index(mirror):
    rows = [(kind, build_row(kind, 0)) for kind in KINDS.values()]
    assert mirror.get_answers(*rows) == ["served"] * 11

    rows = [mirror.hide_row(kind) for kind in KINDS.values()]
    answers = {f"{p.kind.name} {p.route}": p.answer for p in mirror.client.check_rows(rows).probes}
    assert answers == {name: "served" if "search" in name else "not served" for name in ROUTE_NAMES}

    mirror.api.run_indexer()
    assert mirror.get_answers(*rows) == ["not served"] * 11


@pytest.mark.parametrize(("kind", "request_count"), [(COMMENTS, 1), (DOCUMENTS, 4), (PROJECTS, 3)])
def test_check_rows_request_count(mirror, kind, request_count):
    row = mirror.hide_row(kind)
    mirror.api.run_indexer()
    assert set(mirror.get_answers(row)) == {"not served"}
    assert len(mirror.api.requests) == request_count


@pytest.mark.parametrize(
    ("fields", "routes"),
    [({"s3Key": ""}, ["by id", "search"]), ({"documentSource": "UPDATE"}, ["by id", "file"])],
)
def test_check_rows_omits_route_that_cannot_serve_row(mirror, fields, routes):
    check = mirror.client.check_rows([mirror.hide_row(DOCUMENTS, **fields)])
    assert [probe.route for probe in check.probes] == routes


def test_check_rows_finds_row_that_list_omits(mirror):
    assert mirror.get_answers(mirror.hide_row(COMMENTS, read=PUBLIC, commentId=ABSENT)) == [
        "served"
    ]


def test_check_rows_project_is_served_if_any_of_its_rows_is(mirror):
    [twin] = mirror.add_rows(PROJECTS, [0], id="eagle-0")
    check = mirror.client.check_rows([mirror.hide_row(PROJECTS), twin])
    assert check.probes[0][1:4] == ("0" * 24, "by id", "served")
    assert (len(check.probes), check.checked_count, check.total_count) == (2, 1, 1)


def test_check_rows_without_control_is_unknown_or_served(mirror):
    rows = [mirror.hide_row(DOCUMENTS, number) for number in range(3)]
    assert mirror.get_answers(*rows) == ["unknown", "unknown", "served"] * 3


def test_check_rows_unreadable_mirror_is_unknown(mirror, monkeypatch):
    def fail_scan(*args, **kwargs):
        yield from ()
        raise ReadError("scripted")

    monkeypatch.setattr(RowReader, "scan_rows", fail_scan)
    assert mirror.get_answers(mirror.hide_row(COMMENTS)) == ["unknown"]


def test_check_rows_tries_controls_under_other_parents(mirror):
    mirror.hide_row(KINDS["notifications"])
    rows = [mirror.hide_row(DOCUMENTS, number) for number in range(3)]
    mirror.add_rows(DOCUMENTS, range(10, 20), projectId="notifications-0")
    mirror.add_rows(DOCUMENTS, [20])
    mirror.api.run_indexer()
    assert mirror.get_answers(*rows) == ["not served"] * 9


def test_check_rows_reads_few_rows_for_controls(mirror, monkeypatch):
    mirror.add_rows(COMMENTS, range(3, 500))
    row, scan_rows, read_rows = mirror.hide_row(COMMENTS), RowReader.scan_rows, []
    monkeypatch.setattr(
        RowReader,
        "scan_rows",
        lambda *args, **kwargs: (read_rows.append(r) or r for r in scan_rows(*args, **kwargs)),
    )
    assert mirror.get_answers(row) == ["not served"]
    assert len(read_rows) < 200


@pytest.mark.parametrize(
    "response",
    [
        pytest.param(("<html>secret</html>", 404), id="edge 404"),
        pytest.param(({"error": "Endpoint not found."}, 404), id="router 404"),
        pytest.param(({"error": "Document not found"}, 404), id="other environment"),
        pytest.param(("<html>secret</html>", 200), id="single-page app"),
        pytest.param(({"error": "secret"}, 403), id="edge gate"),
        pytest.param(("", 302, {"Location": "/blocked.html"}), id="redirect"),
        pytest.param(([], 200), id="empty list"),
    ],
)
def test_check_rows_foreign_response_is_unknown(mirror, response):
    mirror.api.intercept = lambda request: response
    probes = mirror.client.check_rows([mirror.hide_row(DOCUMENTS)]).probes
    assert [probe.answer for probe in probes] == ["unknown"] * 3
    assert all(probe.reason and "secret" not in probe.reason for probe in probes)
    assert "GET /blocked.html" not in mirror.api.requests


def test_check_rows_eagle_api_search_is_no_evidence(mirror):
    page = build_search_page(f"{1:024x}")
    mirror.api.intercept = lambda request: page if request.path == "/api/search" else ({}, 404)
    assert mirror.get_answers(mirror.hide_row(PROJECTS)) == ["unknown"] * 2


@pytest.mark.parametrize("path_suffix", ["/download", "/search"])
def test_check_rows_route_that_edge_blocks_is_unknown(mirror, path_suffix):
    row = mirror.hide_row(DOCUMENTS)
    mirror.api.run_indexer()
    mirror.api.intercept = lambda request: ("", 404) if request.path.endswith(path_suffix) else None
    assert sorted(mirror.get_answers(row)) == ["not served", "not served", "unknown"]


@pytest.mark.parametrize(
    "page",
    [
        build_search_page("documents-1", "other"),
        build_search_page("documents-1", total=900),
        build_search_page("documents-1", dropped=["docIds"]),
        build_search_page(),
    ],
    ids=["unfiltered", "partial", "dropped filter", "empty index"],
)
def test_check_rows_unreliable_search_is_unknown(mirror, page):
    mirror.api.intercept = lambda request: page if request.path == "/api/search" else None
    assert mirror.get_answers(mirror.hide_row(DOCUMENTS))[-1] == "unknown"


@pytest.mark.parametrize("first_page", [["documents-1"], ["documents-1", "other"]])
def test_check_rows_old_demi_gives_true_answer_or_unknown(mirror, first_page):
    def respond_as_old_demi(request):
        if request.path == "/api/documents":
            return [{"id": row_id} for row_id in first_page]
        return ({"error": "Endpoint not found."}, 404) if "comments" in request.path else None

    mirror.api.intercept = respond_as_old_demi
    rows = [(DOCUMENTS, build_row(DOCUMENTS, 0)), mirror.hide_row(DOCUMENTS, 2)]
    probes = mirror.client.check_rows([*rows, (COMMENTS, build_row(COMMENTS, 0))]).probes
    answers = [probe.answer for probe in probes if probe.route == "by id"]
    assert answers == ["served", "not served", "unknown"]


def test_check_rows_sends_no_credential(mirror, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password hunter2")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    header_names = set()

    def set_cookie(request):
        header_names.update(request.headers.keys())
        return "", 404, {"Set-Cookie": "session=1; Path=/"}

    mirror.api.intercept = set_cookie
    mirror.get_answers(mirror.hide_row(COMMENTS))
    assert len(mirror.api.requests) == 2
    assert header_names <= {"Host", "Accept", "Accept-Encoding", "Connection", "User-Agent"}


@pytest.mark.parametrize("status", [429, 503])
def test_check_rows_retries_transient_status(mirror, status):
    responses = [("", status, {"Retry-After": "3"})]
    mirror.api.intercept = lambda request: responses.pop() if responses else None
    assert mirror.get_answers(mirror.hide_row(COMMENTS)) == ["not served"]
    assert mirror.clock.waits == [3]


@pytest.mark.parametrize(
    ("status", "headers", "request_count"),
    [(429, {}, 3), (429, {"Retry-After": "3600"}, 1), (500, {}, 3)],
)
def test_check_rows_limits_retries(mirror, status, headers, request_count):
    mirror.api.intercept = lambda request: ("", status, headers)
    rows = [mirror.hide_row(DOCUMENTS, number) for number in range(2)]
    assert mirror.get_answers(*rows) == ["unknown"] * 6
    assert len(mirror.api.requests) == request_count
    assert mirror.clock.monotonic() < 30

    mirror.api.intercept = lambda request: None
    assert mirror.get_answers(rows[0])[0] == "not served"


def test_check_rows_closed_port_is_tried_once(mirror, monkeypatch):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("DEMI_PUBLIC_BASE", f"http://127.0.0.1:{unused_socket.getsockname()[1]}")
        with closing(open_public_client(mirror.clock, RowReader(mirror.store))) as client:
            rows = [mirror.hide_row(kind) for kind in KINDS.values()]
            probes = client.check_rows(rows, wait_seconds=60).probes
    assert [probe.answer for probe in probes] == ["unknown"] * 11
    assert all("ConnectError" in probe.reason for probe in probes)
    assert mirror.clock.waits == []  # the rate limiter would delay a second request


def test_check_rows_sends_at_most_five_requests_a_second(mirror):
    send_times = []
    mirror.api.intercept = lambda request: send_times.append(mirror.clock.monotonic())
    mirror.clock.sleep(10)
    mirror.get_answers(*mirror.add_rows(DOCUMENTS, range(10, 22), read=PRIVATE))
    assert len(send_times) == 15
    assert all(sixth - first >= 1 for first, sixth in zip(send_times, send_times[5:], strict=False))


def test_check_rows_samples_first_records_and_each_kind(mirror):
    comments = mirror.add_rows(COMMENTS, range(10, 610), read=PRIVATE)
    check = mirror.client.check_rows([*comments, mirror.hide_row(KINDS["updates"])])
    assert (check.checked_count, check.total_count) == (500, 601)
    assert [p.key for p in check.probes] == [
        *(f"comments-{n}" for n in range(10, 509)),
        "updates-0",
    ]
    assert {probe.answer for probe in check.probes} == {"not served"}
    assert len(mirror.api.requests) == 7


def test_check_rows_polls_search_until_indexer_runs(mirror):
    def respond_by_time(request):
        if mirror.clock.monotonic() > 40:
            mirror.api.run_indexer()
        return ("", 403) if 10 < mirror.clock.monotonic() < 20 else None

    mirror.api.intercept = respond_by_time
    rows = [mirror.hide_row(DOCUMENTS), mirror.hide_row(PROJECTS)]
    assert mirror.get_answers(*rows, wait_seconds=600) == ["not served"] * 5
    assert 40 < mirror.clock.monotonic() < 60
    assert sum("/search" not in request for request in mirror.api.requests) == 4


def test_check_rows_stops_polling_at_timeout(mirror):
    assert mirror.get_answers(mirror.hide_row(DOCUMENTS), wait_seconds=60)[-1] == "served"
    assert 60 <= mirror.clock.monotonic() < 62


def test_check_rows_polling_is_cancellable(mirror):
    mirror.api.intercept = lambda request: mirror.clock.stop() if "docIds" in request.args else None
    with pytest.raises(KeyboardInterrupt):
        mirror.get_answers(mirror.hide_row(DOCUMENTS), wait_seconds=60)


def test_check_routes_names_each_failing_route(mirror):
    assert mirror.client.check_routes() == dict.fromkeys(ROUTE_NAMES, "")
    mirror.api.intercept = lambda request: ("", 404) if request.method == "HEAD" else None
    failing_names = [name for name, reason in mirror.client.check_routes().items() if reason]
    assert failing_names == ["documents file"]
