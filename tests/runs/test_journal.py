import hashlib

from opslib.runs.journal import (
    Journal,
    JournalHeader,
    compute_fingerprint,
    read_entries,
    read_header,
)


def test_fingerprint_matches_documented_hash():
    row = {"name": "Café", "id": "a", "_etag": "1", "_ts": 2, "movedFromProjectId": "3"}

    assert (
        compute_fingerprint(row)
        == hashlib.sha256(rb'{"id":"a","name":"Caf\u00e9"}').hexdigest()[:32]
    )


def test_journal_preserves_lone_surrogate(tmp_path):
    path, header = tmp_path / "journal.jsonl", JournalHeader(run="first", mirror="here")
    row = {"id": "a", "headline": "Cut short \ud83d"}
    entry = {"kind": "updates", "key": "a", "before": [row], "after": [compute_fingerprint(row)]}

    Journal(path, header).append([entry])
    Journal(path, header).append([entry])

    assert read_header(path) == header
    assert [read for _, read in read_entries(path)] == [entry, entry]
