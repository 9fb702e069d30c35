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


class OctoberEagleApi(FakeEagleApi):
    """It withholds fewer fields, and lists a comment whatever its period."""

    comment_fields = responses.COMMENT_FIELDS | {
        *("eaoNotes", "eaoStatus", "proponentNotes", "rejectedNotes", "rejectedReason"),
        *("write", "delete"),
    }

    def is_served_by_id(self, record, schema):
        if record["_schemaName"] == "Comment" and type(record.get("period")) is str:
            period = self.collection.get_record(record["period"]) or {}
            is_period = period.get("_schemaName") == "CommentPeriod"
            if is_period and not super().passes_parent_gate(record):
                return False
        return super().is_served_by_id(record, record["_schemaName"])

    def passes_parent_gate(self, record):
        return record["_schemaName"] == "Comment" or super().passes_parent_gate(record)

    def build_result(self, record, total):
        result = super().build_result(record, total)
        if record["_schemaName"] != "Project":
            return result | responses.select_fields(record, (*responses.PUSH_FIELDS, "_deletedBy"))
        block = responses.get_current_block(record)
        references = result.keys() & responses.PROJECT_REFERENCES
        return (
            result
            | {field: self.collection.get_record(block[field]) for field in references}
            | responses.select_fields(block, ("updatedBy", "write", "delete"))
            | responses.select_fields(record, ("pinsHistory", "cacEmail", "cacMembers"))
        )

    def build_item(self, record):
        return record

    def build_comment(self, comment, fields):
        """An author is removed only if the result has `isAnonymous: true`."""
        result = responses.select_requested_fields(comment, fields)
        return responses.omit_fields(
            result, ["author"] if result.get("isAnonymous") is True else []
        )


class JanuaryEagleApi(OctoberEagleApi):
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

    def is_served_by_id(self, record, schema):
        return self.is_listed(record)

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


API_VERSIONS = {"january": JanuaryEagleApi, "october": OctoberEagleApi, "december": FakeEagleApi}


def create_app(collection, *, api_version="december", limiter=None):
    return API_VERSIONS[api_version](collection).create_app(limiter)
