"""MongoDB records for repush tests, and a fake gateway that logs each push."""

import json
import threading
from collections import Counter
from pathlib import Path

from bson import ObjectId, json_util
from flask import Flask, request

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXAMPLES = json_util.loads((FIXTURES / "push-examples.json").read_text(encoding="utf-8"))
PUBLIC, STAFF = ["public", "staff", "sysadmin"], ["staff", "sysadmin"]
KEY = "test-subscription-key"
NO_PARENT = ({"error": "Parent comment period not found"}, 404)


def make_id(number):
    return f"65ab{number:020x}"


def make_ids(*numbers):
    return [make_id(number) for number in numbers]


def build_record(schema_name, number, **fields):
    return {"_id": ObjectId(make_id(number)), "_schemaName": schema_name, "read": PUBLIC, **fields}


def build_comments(count):
    return [build_record("Comment", number, commentId=number) for number in range(1, count + 1)]


def read_state(path):
    return json.loads(Path(path).read_text())


def get_findings(run):
    return list(zip(run.findings["id"], run.findings["finding"], strict=True))


class FakeGateway:
    """`respond(id, attempt)` returns a Flask response, or None to accept the push."""

    def __init__(self):
        self.respond = lambda record_id, attempt: None
        self.pushes = []
        self._attempts = Counter()
        self._lock = threading.Lock()
        self.app = Flask(__name__)
        self.app.put("/eagle/<route>/<record_id>")(self._handle_put)

    @property
    def ids(self):
        return [push["id"] for push in self.pushes]

    def _handle_put(self, route, record_id):
        if request.headers.get("Ocp-Apim-Subscription-Key") != KEY:
            return {"statusCode": 401, "message": "Access denied"}, 401
        with self._lock:
            self.pushes.append({"id": record_id, "route": route, "body": request.get_json()})
            self._attempts[record_id] += 1
            attempt = self._attempts[record_id]
        return self.respond(record_id, attempt) or {"id": record_id, "action": "upsert"}
