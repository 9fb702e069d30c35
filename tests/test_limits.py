"""Input past each limit is refused by a process with 1 GB of memory and 20 s of CPU time."""

import gzip
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opslib.common.json import decode_json, decode_response, encode_json
from opslib.errors import LimitError
from tests.support.servers.cosmos import KEY
from tests.support.servers.port_forward import serve_tcp

PROGRAM = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
from pathlib import Path
from opslib.common.clock import Clock
lazy from opslib.demi.store import open_store
lazy from opslib.eagle.source import open_source
from opslib.errors import OpsError
from opslib.common.limits import read_input_file
from opslib.runs.tables import iterate_csv
from opslib.model.kinds import DOCUMENTS
lazy from opslib.runs.ids_file import read_ids
lazy from opslib.settings import MirrorSettings
try:
    {statement}
except OpsError as error:
    print(error)
    sys.exit(error.exit_code)
"""
SCAN_EAGLE = "list(open_source(Clock()).scan_records(DOCUMENTS))"
OK = b"HTTP/1.1 200 OK\r\nconnection: close\r\n"


def run_capped(statement, **variables):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), **variables}
    command = [sys.executable, "-c", PROGRAM.format(statement=statement)]
    process = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert process.stderr == ""
    return process.returncode, process.stdout


def build_handler(headers, chunk, *, is_endless=False):
    def handle_connection(connection):
        connection.recv(65536)
        connection.sendall(OK + headers + b"\r\n" + chunk)
        while is_endless:
            connection.sendall(chunk)

    return handle_connection


ENDLESS_BODY = build_handler(b"", b"[0," * 100_000, is_endless=True)
HUGE_TOTAL = [{"searchResults": [{"_id": "a"}], "meta": [{"searchResultsTotal": 10**12}]}]


@pytest.mark.parametrize(
    ("create_handler", "limit"),
    [
        (lambda: ENDLESS_BODY, "limit of 64 MB"),
        (
            lambda: build_handler(b"content-encoding: gzip\r\n", gzip.compress(bytes(10**8), 1)),
            "limit of 64 MB",
        ),
        (lambda: build_handler(b"", b"[" * 10**6 + b"]" * 10**6), "limit of 200 levels"),
        (lambda: build_handler(b"", json.dumps(HUGE_TOTAL).encode()), "limit is 10,000,000"),
    ],
    ids=["endless body", "compressed body", "nesting", "total"],
)
def test_eagle_response_past_limit_is_refused(create_handler, limit):
    with serve_tcp(create_handler()) as port:
        exit_code, message = run_capped(
            SCAN_EAGLE, EAGLE_API_BASE=f"http://127.0.0.1:{port}/api/public"
        )
    assert exit_code == 1
    assert limit in message


def test_cosmos_response_past_limit_is_refused():
    with serve_tcp(ENDLESS_BODY) as port:
        exit_code, message = run_capped(
            "open_store(MirrorSettings.load(), Clock())",
            COSMOS_ENDPOINT=f"http://127.0.0.1:{port}",
            COSMOS_KEY=KEY,
        )
    assert exit_code == 1
    assert "limit of 64 MB" in message


@pytest.mark.parametrize(
    ("statement", "byte", "size", "limit"),
    [
        ("read_input_file(Path('input'))", b"", 5 * 10**9, "limit of 200 MB"),
        ("list(iterate_csv(Path('input'), ['id']))", b"", 5 * 10**9, "limit of 1000 MB"),
        ("read_ids(Path('input'), DOCUMENTS)", b"", 5 * 10**9, "limit of 100 MB"),
        ("read_ids(Path('input'), DOCUMENTS)", b"\n", 2 * 10**7, "limit of 2,000,000 lines"),
        ("read_ids(Path('input'), DOCUMENTS)", b",", 2 * 10**7, "limit of 10,000,000 bytes"),
    ],
    ids=["any file", "CSV file", "ids file", "line count", "line length"],
)
def test_file_past_limit_is_refused(statement, byte, size, limit):
    Path("input").write_bytes(byte * size)
    os.truncate("input", size)  # Without `byte`, the file is sparse.
    exit_code, message = run_capped(statement)
    Path("input").unlink()
    assert exit_code == 2
    assert limit in message


def test_decode_response_accepts_200_levels_and_refuses_201():
    body = b'{"a":[' * 100 + b"1" + b"]}" * 100
    assert decode_response(body) == json.loads(body)
    with pytest.raises(LimitError):
        decode_response(b"[" + body + b"]")


@given(st.text('[]{}"\\ a'))
def test_decode_response_brackets_in_text_are_no_nesting(text):
    value = {text: [text * 300]}
    for _ in range(198):
        value = [text, value]

    assert decode_response(json.dumps(value).encode()) == value
    with pytest.raises(LimitError):
        decode_response(json.dumps([value]).encode())


@given(st.dictionaries(st.text(st.characters()), st.text(st.characters(max_codepoint=0xDBFF))))
def test_json_codec_round_trips_text_with_unpaired_surrogates(value):
    value["\ud83c"] = "\\\ud83c"
    assert decode_json(encode_json(value).decode()) == json.loads(json.dumps(value))


def test_encode_json_with_surrogate_writes_nan_as_null_and_sorts_keys():
    value = {"b": "é\ud83c", "a": math.nan}
    assert encode_json(value, sort_keys=True).decode() == '{"a":null,"b":"é\\ud83c"}'


@pytest.mark.parametrize("text", ["", "NaN", "[Infinity]", "<html>", '{"a": 1'])
def test_decode_json_invalid_text_raises_value_error(text):
    with pytest.raises(ValueError, match=r"Expecting|is not JSON"):
        decode_json(text)
