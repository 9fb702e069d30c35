"""Any JSON value in any field of a record maps to a row that can be stored, and is then in sync."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opslib.common.json import decode_json, encode_json
from opslib.model.kinds import KINDS, PROJECTS
from opslib.rules.access import compute_acl
from opslib.rules.legacy import is_accepted_acl
from opslib.rules.mappings import map_content
from opslib.rules.masking import build_field_diffs, get_display_name
from opslib.rules.staleness import find_stale_fields, is_older_than_stored
from tests.rules.builders import ID, NOW, PUBLIC, build_test_row

texts = st.text(max_size=8) | st.sampled_from(
    ["public", "published", "2026-03-01", "March 1, 2025", "1e999", "<p>&#xD83C;", "\ud83c", ID]
)
scalars = st.none() | st.booleans() | st.integers(-(10**30), 10**30) | texts
scalars |= st.floats(allow_nan=False, allow_infinity=False)
json_values = st.recursive(
    scalars,
    lambda values: (
        st.lists(values, max_size=3)
        | st.dictionaries(
            st.sampled_from(["_id", "document", "alt", "caption"]), values, max_size=3
        )
    ),
    max_leaves=5,
)
SOURCE_FIELDS = (
    *("read", "project", "period", "isDeleted", "notifiedAt", "_updatedDate", "internalURL"),
    *("internalExt", "internalSize", "internalMime", "internalOriginalSha256"),
)


@pytest.mark.parametrize("kind", [k for k in KINDS.values() if k is not PROJECTS], ids=repr)
@settings(max_examples=100)
@given(data=st.data())
def test_build_row_arbitrary_json_is_storable_and_in_sync(kind, data):
    field_names = st.sampled_from([*map_content(kind, {}, {}), *SOURCE_FIELDS])
    old_record, record = (
        {"_id": ID} | data.draw(st.dictionaries(field_names, json_values, min_size=3, max_size=8))
        for _ in range(2)
    )
    old_row = build_test_row(kind, old_record)
    acl = compute_acl(kind, record, PUBLIC)

    row = build_test_row(kind, record, stored=old_row, read=acl)

    assert find_stale_fields(kind, record, row, {}) == []
    assert is_accepted_acl(kind, row["read"], record, PUBLIC)
    assert not is_older_than_stored(record, row)
    assert decode_json(encode_json(row)).keys() == row.keys()
    fields = find_stale_fields(kind, record, old_row, {})
    diffs = build_field_diffs(kind, row, old_row, record=record, now=NOW, fields=fields)
    shown = [
        get_display_name(kind, record, [row], NOW),
        *(diff.eagle + diff.demi for diff in diffs),
    ]
    assert "".join(shown).encode().decode() == "".join(shown)
