"""Invented records, with the responses that running eagle-api servers gave for them."""

import json
from pathlib import Path

from bson import json_util

from opslib.sandbox.mongod import convert_from_bson

_PATH = Path(__file__).parents[1] / "fixtures/eagle-recorded-cases.json"
_JSON_OPTIONS = json_util.JSONOptions(tz_aware=True)

CASES = json.loads(_PATH.read_text())["cases"]
"""The file's `about` describes the keys of a case."""


def get_case_id(case):
    return case["stored"]["_id"]["$oid"]


def get_response(case, api_version):
    """Return the case's `listed`, `byId` and `body`. October has a body only where it differs."""
    return case["december"] | case[api_version]


def build_stored_records():
    """Return every case's record, as `RecordCollection` and `convert_to_bson` take it."""
    text = json.dumps([case["stored"] for case in CASES])
    return convert_from_bson(json_util.loads(text, json_options=_JSON_OPTIONS))
