"""The response parsers, on responses recorded from a real eagle-api and on arbitrary JSON."""

import copy
import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opslib.common.json import decode_response
from opslib.eagle.api.pages import parse_comments, parse_item, parse_search
from opslib.errors import ReadError

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures/exchanges.json").read_text())
EXCHANGES = {exchange["name"]: exchange for exchange in RECORDED}
COMMENTS = {
    "comments-one-period": (5, 5),
    "comments-empty-period": (0, 0),
    "comments-second-page": (5, 105),
    "comments-past-last-page": (0, 105),
    "comments-repeated-period-hidden-parents": (5, 5),
    "comments-all-periods-census": (116, 116),
}


def parse_exchange(name):
    exchange = copy.deepcopy(EXCHANGES[name])
    return parse_comments(exchange["body"], exchange["headers"].get("x-total-count"))


@pytest.mark.parametrize(
    "name", [e["name"] for e in RECORDED if "/search" in e["request"] and e["status"] == 200]
)
def test_parse_search_returns_records_unchanged(name):
    body = EXCHANGES[name]["body"]
    assert parse_search(copy.deepcopy(body), "Any").records == body[0]["searchResults"]


@pytest.mark.parametrize(
    ("name", "count", "total"),
    [
        ("projects-sorted", 4, 4),
        ("projects-second-page", 1, 4),
        ("projects-past-last-page", 0, 4),
        ("project-by-id-unpublished-empty", 0, 0),
        ("documents-past-last-page-no-total", 0, 0),
    ],
)
def test_parse_search_returns_total(name, count, total):
    page = parse_search(EXCHANGES[name]["body"], "Any")
    assert (len(page.records), page.total) == (count, total)


@pytest.mark.parametrize(
    "body",
    [
        EXCHANGES["documents-malformed-project"]["body"],
        None,
        [],
        [{"searchResults": []}],
        [{"searchResults": [{"_id": "a"}], "meta": []}],
        [{"searchResults": [{"name": "no id"}], "meta": [{"searchResultsTotal": 1}]}],
        [{"searchResults": None, "meta": [{"searchResultsTotal": 1}]}],
    ],
)
def test_parse_search_other_shape_raises(body):
    with pytest.raises(ReadError, match="response for Project is not a search result"):
        parse_search(body, "Project")


@pytest.mark.parametrize("name", COMMENTS)
def test_parse_comments_returns_records_and_total(name):
    page = parse_exchange(name)
    assert (len(page.records), page.total) == COMMENTS[name]


@pytest.mark.parametrize("name", ["comments-without-count", "comments-without-page-number"])
def test_parse_comments_wrapped_or_null_body_raises(name):
    with pytest.raises(ReadError, match="not a bare list"):
        parse_exchange(name)


@pytest.mark.parametrize("total", [None, "", "undefined", "-1", "1.5", "9" * 5000])
def test_parse_comments_invalid_total_raises(total):
    with pytest.raises(ReadError, match="x-total-count"):
        parse_comments([], total)


@pytest.mark.parametrize("flag", [{}, {"isAnonymous": None}, {"isAnonymous": "false"}])
def test_parse_comments_keeps_author_only_when_not_anonymous(flag):
    body = [{"_id": "a", "author": "A", **flag}, {"_id": "b", "author": "B", "isAnonymous": False}]
    assert [record.get("author") for record in parse_comments(body, "2").records] == [None, "B"]


KEYS = st.sampled_from(["_id", "searchResults", "meta", "searchResultsTotal", "author", "period"])
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(st.characters(), max_size=5),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(KEYS, children, max_size=3),
    max_leaves=8,
)  # fmt: skip
RECORDS = st.lists(st.fixed_dictionaries({"_id": st.just("a") | JSON_VALUES}), max_size=2)
SEARCH_BODIES = st.builds(
    lambda records, total: [{"searchResults": records, "meta": [{"searchResultsTotal": total}]}],
    RECORDS | JSON_VALUES,
    st.integers() | JSON_VALUES,
)


@settings(max_examples=200)
@given(JSON_VALUES | RECORDS | SEARCH_BODIES, st.none() | st.just("3") | st.text())
def test_parsers_arbitrary_json_return_valid_page_or_raise_read_error(value, total_header):
    body = decode_response(json.dumps(value).encode())
    for parse in (lambda: parse_search(body, "Any"), lambda: parse_comments(body, total_header)):
        with suppress(ReadError):
            page = parse()
            assert type(page.total) is int
            assert page.total >= 0
            assert all(isinstance(record["_id"], str) for record in page.records)
    with suppress(ReadError):
        assert (parse_item(body, "a") or {"_id": "a"})["_id"] == "a"
