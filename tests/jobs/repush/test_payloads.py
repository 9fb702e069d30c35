import json
from contextlib import closing
from datetime import UTC, datetime

import orjson
import pytest
from bson import Decimal128, Int64, ObjectId
from hypothesis import given
from hypothesis import strategies as st

from opslib.eagle.mongo.push_payloads import build_payload
from opslib.eagle.mongo.repository import MongoRepository
from opslib.eagle.mongo.schemas import LEGISLATION_BLOCKS, MODELS
from opslib.settings import MongoSettings
from tests.support.fake_gateway import EXAMPLES, build_record, make_id

ID = ObjectId(make_id(7))
DROPPED = "dropped"


class NoReferences:
    def list_items(self):
        return {}

    def get_organizations(self, ids):
        return {}


def build_doc(push_kind, **fields):
    stored = {"_id": ID, "_schemaName": MODELS[push_kind].name, **fields}
    return build_payload(push_kind, stored, NoReferences(), 1)["doc"]


@pytest.mark.parametrize("example", EXAMPLES["examples"], ids=lambda example: example["name"])
def test_repush_payload_matches_example(example, epic, gateway, run_repush):
    epic.insert_many([*EXAMPLES["references"], example["record"]])
    expected = json.loads(example["bodyText"])
    doc = {k: v for k, v in expected["doc"].items() if v != EXAMPLES["processStart"]}
    if example["name"] == "project":
        doc["pins"] = doc["pins"][:1]
    run_repush(kind=example["kind"], allow_widen=True, allow_email=True)
    (push,) = (push for push in gateway.pushes if push["id"] == doc["_id"])
    assert f"/eagle/{push['route']}/{push['id']}" == example["path"]
    # As text, so that 250 is not 250.0 and false is not 0.
    sent = json.dumps(push["body"] | {"pushedAt": 0}, sort_keys=True)
    assert sent == json.dumps(expected | {"doc": doc, "pushedAt": 0}, sort_keys=True)


CAST_EXAMPLES = {
    "string": (1, "1"),
    "number": ("1", 1),
    "bool": ("1", True),
    "date": ("2020-01-02", "2020-01-02T00:00:00.000Z"),
    "objectId": (make_id(171).upper(), make_id(171)),
    "mixed": ({"a": 1}, {"a": 1}),
}
ENRICHED_FIELDS = ("pins", "applicableRegulation", "_schemaName")


@pytest.mark.parametrize("push_kind", [*MODELS, "legislationBlock"])
def test_payload_applies_cast_and_default_of_every_field(push_kind):
    def build_fields(**fields):
        if push_kind == "legislationBlock":
            return build_doc("project", legislation_2018=fields)["legislation_2018"]
        return build_doc(push_kind, **fields)

    for field in EXAMPLES["schemas"][MODELS[push_kind].name if push_kind in MODELS else push_kind]:
        name, type_name = field["name"], field["type"].strip("[]")
        if type_name in CAST_EXAMPLES and name not in ENRICHED_FIELDS:
            stored, sent = CAST_EXAMPLES[type_name]
            assert build_fields(**{name: stored})[name] == (
                sent if type_name == field["type"] else [sent]
            ), name
            default = DROPPED if name == "cacEmail" else field.get("default", DROPPED)
            assert repr(build_fields().get(name, DROPPED)) == repr(default), name


@pytest.mark.parametrize(
    ("field", "stored", "sent"),
    [
        ("author", True, "true"),
        ("author", 49.0, "49"),
        ("author", {"_id": "inner"}, "inner"),
        ("author", ["a"], DROPPED),
        ("author", " kept ", " kept "),
        (
            "author",
            datetime(2020, 1, 2, 3, 4, 5, tzinfo=UTC),
            "Thu Jan 02 2020 03:04:05 GMT+0000 (Coordinated Universal Time)",
        ),
        ("commentId", "", None),
        ("commentId", True, 1),
        ("commentId", float("nan"), DROPPED),
        ("commentId", "seven", DROPPED),
        ("isAnonymous", "no", False),
        ("isAnonymous", "", DROPPED),
        ("isAnonymous", None, None),
        ("dateAdded", 86_400_000, "1970-01-02T00:00:00.000Z"),
        ("dateAdded", "March 4, 2019", "2019-03-04T00:00:00.000Z"),
        ("period", {"_id": ID, "name": "populated"}, make_id(7)),
        ("period", "", DROPPED),
        ("documents", [ID, "bad"], DROPPED),
        ("demiPushError", "bookkeeping", DROPPED),
    ],
)
def test_payload_casts_stored_value(field, stored, sent):
    assert build_doc("comment", **{field: stored}).get(field, DROPPED) == sent


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.floats(),
    st.text(max_size=8),
    st.binary(max_size=4),
    st.integers(-(2**63), 2**63 - 1).map(Int64),
    st.datetimes(timezones=st.just(UTC)),
    st.sampled_from([ID, make_id(7), Decimal128("1.5"), Decimal128("NaN"), "1e999", "0001-01-01"]),
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["_id", "name", "document"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("push_kind", MODELS)
@given(value=VALUES)
def test_payload_is_json_for_any_stored_value(push_kind, value):
    fields = dict.fromkeys([*MODELS[push_kind].schema, "undeclared"], value)
    if push_kind == "project":
        block = EXAMPLES["schemas"]["legislationBlock"]
        fields[LEGISLATION_BLOCKS[2]] = {field["name"]: value for field in block}
    doc = build_doc(push_kind, **fields)
    assert json.loads(orjson.dumps(doc)) == doc


def test_payload_timestamp_is_server_time_before_read(epic):
    epic.insert_one(build_record("Comment", 1))

    def get_server_milliseconds():
        return epic.database.command("hello")["localTime"].timestamp() * 1000

    with closing(MongoRepository(MongoSettings.load())) as repository:
        before = get_server_milliseconds()
        epic.database.command("profile", 2)
        pushed_at = repository.get_payload("comment", make_id(1))["pushedAt"]
        epic.database.command("profile", 0)
    read = epic.database["system.profile"].find_one({"command.filter._id": {"$exists": True}})
    assert round(before) <= pushed_at <= round(read["ts"].timestamp() * 1000)
