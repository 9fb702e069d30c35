"""Earlier versions of eagle-api, as their differences from the sandbox's fake."""

import sys

from flask import request

from opslib.sandbox import eagle_responses as responses
from opslib.sandbox.fake_eagle import (
    FakeEagleApi,
    Query,
    build_response,
    select_page,
    split_values,
)


class JanuaryEagleApi(FakeEagleApi):
    """No parent gate, status gate or page limit. It also answers queries that opslib never sends,
    so that it can be compared with every response in fixtures/exchanges.json.
    """

    cache_seconds = 4

    def create_app(self, limiter=None):
        app = super().create_app(limiter)
        app.get("/api/search", endpoint="alias")(self.handle_search)
        return app

    def handle_comments(self):
        response = super().handle_comments()
        total = int(response.headers["x-total-count"])
        results = response.json if "pageNum" in request.args else None
        if request.method == "HEAD" or request.args.get("count") == "true":
            response.data = build_response(results if total else []).data
            return response
        envelope = {"_id": None, "total_items": total, "results": results}
        return build_response([envelope] if total else [])

    def search_dataset(self, dataset):
        matches = self.run_query(Query(dataset, self.get_filters(dataset), self.get_sort_keys()))
        return self.get_page(matches, dataset), len(matches)

    def is_listed(self, record):
        has_public_role = responses.has_public_role(record.get("read"))
        if record["_schemaName"] == "Document":
            return has_public_role and record.get("isDeleted", False) is False
        return has_public_role or record.get("read") is None

    def build_result(self, record, total):
        schema = record["_schemaName"]
        if schema == "Project" and request.args.get("projectLegislation") == "all":
            return self._build_nested_project(record)
        is_unchanged = schema in ("List", "RecentActivity")
        result = record if is_unchanged else super().build_result(record, total)
        if schema in responses.CHILD_DATASETS and request.args.get("populate") == "true":
            return self._populate_parent(result)
        return result

    def get_filters(self, dataset):
        if "and[dateUpdatedStart]" in request.args:  # read as a field, which no record has
            return (("dateUpdatedStart", frozenset()),)
        return super().get_filters(dataset)

    def get_filter_values(self, name):
        return frozenset(request.args.getlist(name))

    def get_sort_keys(self):
        return tuple(split_values("sortBy", ","))

    def get_page(self, matches, schema):
        return select_page(matches, 100 if schema == "Comment" else 25, max_size=sys.maxsize)

    def _build_nested_project(self, project):
        return project | {
            name: responses.populate_references(
                self.collection, project.get(name) or {}, responses.PROJECT_REFERENCES
            )
            for name in ("legislation_1996", "legislation_2002", "legislation_2018")
        }

    def _populate_parent(self, result):
        """A missing parent becomes `{}`, without its id."""
        parent = self.collection.get_record(result.get("project") or "") or {}
        if parent.get("_schemaName") == "Project":
            block = responses.get_current_block(parent)
            parent |= responses.populate_references(self.collection, block, ("currentPhaseName",))
        return result | {"project": parent}


API_VERSIONS = {"january": JanuaryEagleApi, "october": FakeEagleApi}


def create_app(collection, *, api_version="october", limiter=None):
    return API_VERSIONS[api_version](collection).create_app(limiter)
