"""DEMI's fake public API over a test's mirror, with an index that only the test advances."""

from contextlib import contextmanager

from flask import request

from opslib.common.clock import Clock
from opslib.demi.public_client import ENDPOINTS
from opslib.sandbox.fake_public import SearchIndex, create_app
from tests.support.servers.wsgi import serve_on_pooled_server


class PublicApi:
    def __init__(self, store):
        self.index = SearchIndex(store)
        """Assign it to a push handler's `search_index`, so that pushes update it."""
        self.requests = []
        """The method, path and query of each request, as in "HEAD /api/documents/1/download"."""
        self.intercept = lambda request: None
        """Gets each Flask request. A result other than None replaces the response."""
        self.app = create_app(store, self.index, Clock())
        self.app.before_request(self._record_request)
        self._client = create_app(store, self.index, Clock()).test_client()
        self.run_indexer()

    def run_indexer(self):
        self.index.run_pass()

    def is_served(self, container, row_id):
        """Whether any route serves the row: by id, its file or search. It records no request."""
        kinds = [kind for kind in ENDPOINTS if kind.container == container]
        paths = [f"/api/{ENDPOINTS[kind].path}/{row_id}" for kind in kinds]
        if container == "documents":
            paths.append(f"/api/documents/{row_id}/download")
        if any(self._client.head(path).status_code == 200 for path in paths):
            return True
        query = {
            "documents": {"dataset": "Document", "docIds": row_id},
            "projects": {"dataset": "Project", "keywords": "*", "pageSize": 10_000},
        }.get(container)
        pages = self._client.get("/api/search", query_string=query).json if query else []
        return any(hit["id"] == row_id for page in pages for hit in page["searchResults"])

    def _record_request(self):
        self.requests.append(f"{request.method} {request.full_path.removesuffix('?')}")
        return self.intercept(request)


@contextmanager
def serve_public_api(store, monkeypatch):
    """Index `store` as it is now, serve it, and set DEMI_PUBLIC_BASE until the block ends."""
    api = PublicApi(store)
    with serve_on_pooled_server(api.app) as origin:
        monkeypatch.setenv("DEMI_PUBLIC_BASE", f"{origin}/api")
        try:
            yield api
        finally:
            monkeypatch.delenv("DEMI_PUBLIC_BASE", raising=False)
