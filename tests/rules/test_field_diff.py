import pytest

from opslib.model.comparison import MASKED, FieldDiff
from opslib.model.kinds import COMMENTS, DOCUMENTS, ORGANIZATIONS
from opslib.rules.masking import build_field_diffs, is_free_text_field
from opslib.rules.rows import find_changed_fields
from tests.rules.builders import NOW, PUBLIC

STAFF = ["staff"]


@pytest.mark.parametrize(
    ("kind", "field", "expected", "stored", "shown"),
    [
        (ORGANIZATIONS, "city", "Hope", "Yale", ("Hope", "Yale")),
        (ORGANIZATIONS, "city", "Hope", "x" * 201, ("Hope", "(201 characters)")),
        (ORGANIZATIONS, "postal", "V0X", "V1X", (MASKED, MASKED)),
        (DOCUMENTS, "description", "About", "1 Example Road", ("About", "(14 characters)")),
        (DOCUMENTS, "description", "x" * 1001, None, ("x" * 1000 + "…", "")),
        (DOCUMENTS, "displayName", "Cut \ud83c", "Old", ("Cut ?", "Old")),
        (DOCUMENTS, "fileSize", 10, 20.5, ("10", "20.5")),
        (DOCUMENTS, "s3Key", "new", "old", (MASKED, MASKED)),
        (DOCUMENTS, "unmappedToken", "secret", "x", ("(6 characters)", "(1 character)")),
        (COMMENTS, "author", None, "Name", ("", MASKED)),
        (COMMENTS, "eaoNotes", "New", "Old", (MASKED, MASKED)),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_build_field_diffs_public_row_follows_display_policy(kind, field, expected, stored, shown):
    rows = ({"read": PUBLIC, field: value} for value in (expected, stored))
    assert build_field_diffs(kind, *rows, record={}, now=NOW) == (FieldDiff(field, *shown),)


def test_build_field_diffs_without_record_shows_only_lengths_of_free_text():
    rows = ({"read": PUBLIC, "description": text} for text in ("Redacted", "Personal text"))
    assert build_field_diffs(DOCUMENTS, *rows, record=None, now=NOW) == (
        FieldDiff("description", "(8 characters)", "(13 characters)"),
    )


@pytest.mark.parametrize(("record", "fields"), [(None, {}), ({}, {"levelHeldAt": "2026-01-01"})])
def test_build_field_diffs_private_row_shows_only_parent_and_access(record, fields):
    expected = {"displayName": "New", "fileSize": 1, "projectId": "7", "read": STAFF, **fields}
    stored = {"displayName": "Old", "fileSize": 2, "projectId": "8", "read": ["team"], **fields}
    assert build_field_diffs(DOCUMENTS, expected, stored, record=record, now=NOW) == (
        FieldDiff("displayName", MASKED, MASKED),
        FieldDiff("fileSize", MASKED, MASKED),
        FieldDiff("projectId", "7", "8"),
        FieldDiff("read", '["staff"]', '["team"]'),
    )


def test_find_changed_fields_omits_bookkeeping_and_includes_removed_fields():
    before = {"id": "1", "_etag": "a", "updatedAt": "a", "sources": {}, "removed": 1}
    assert find_changed_fields(before, {"id": "1", "updatedAt": "b", "added": 2}) == [
        "added",
        "removed",
    ]


def test_is_free_text_field_includes_titles_but_not_labels():
    fields = ["displayName", "description", "typeId", "read", "datePosted"]
    assert list(filter(is_free_text_field, fields)) == ["displayName", "description"]


def test_build_field_diffs_late_difference_shows_only_eagle_text_around_it():
    rows = (
        {"read": PUBLIC, "description": "a" * 1500 + "b" * 100 + ending}
        for ending in ("[removed]", "1 Example Road")
    )
    assert build_field_diffs(DOCUMENTS, *rows, record={}, now=NOW) == (
        FieldDiff("description", "…" + "b" * 100 + "[removed]", "(1,614 characters)"),
    )
