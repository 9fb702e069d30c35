"""No run file but the journal contains a control character from a record."""

import json
import re
from pathlib import Path

from opslib import Backfill, Investigate, Reconcile, Repair, Undo
from tests.support.small_corpus import create_small_environment

NAME = "Site\x1b[2J\x1b]0;title\x07\x9b31m\x08\x7f\x00\r plan"
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def iterate_strings(value):
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from iterate_strings(item)
    elif isinstance(value, str):
        yield value


def read_decoded_text(path):
    """Return a file's text. JSON is decoded, because `jq -r` would print what it escapes."""
    text = path.read_bytes().decode()
    if path.suffix not in (".json", ".jsonl", ".ipynb"):
        return text
    documents = text.strip().split("\n") if path.suffix == ".jsonl" else [text]
    return " ".join(iterate_strings([json.loads(document) for document in documents]))


def test_run_files_names_with_escape_sequences_contain_no_control_character(create_environment):
    environment = create_small_environment(create_environment)
    document = environment.get_document()
    environment.push_record(document["project"], name=NAME, seconds_ago=600)
    environment.edit_row(
        "projects", environment.get_project_row(document["project"])["id"], name=NAME
    )
    environment.edit_row("documents", document["_id"], displayName=f"Old {NAME}")
    environment.eagle.update_record(document["_id"], displayName=NAME, description=NAME)
    organization_id = environment.list_published("Organization")[0]["_id"]
    environment.eagle.update_record(organization_id, name=NAME)

    reconcile = Reconcile.run()
    Investigate.run(id=document["_id"])
    Backfill.run(only="organizations")
    repair = Repair.run(plan=Repair.run().result.run, live=True, reason=NAME)
    Undo.run(run_id=repair.result.run, live=True, allow_widen=True)

    assert "Site" in read_decoded_text(reconcile.folder.path / "findings.csv")
    paths = (path for path in Path("runs").rglob("*.*") if path.name != "journal.jsonl")
    assert {p.name for p in paths if CONTROL_CHARACTER.search(read_decoded_text(p))} == set()
