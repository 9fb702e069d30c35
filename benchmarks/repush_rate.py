"""How close a repush comes to its configured rate when DEMI's responses are slow.

Runs `opslib repush` on the wall clock, against a real mongod and a fake gateway that allows
300 requests a minute. The rate is measured at the gateway, from the first arrival to the last.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time

from flask import Flask
from pymongo import MongoClient

from opslib.sandbox.corpus import DEMO, generate_corpus
from opslib.sandbox.mongod import convert_to_bson, run_mongod
from opslib.sandbox.wsgi_server import serve_app
from tests.support.rate_limit import FixedWindowLimiter
from tests.support.servers import is_setting
from tests.support.servers.tools import find_program

LATENCY_RANGES = {"50 ms": (0.05, 0.05), "50 ms to 1 s": (0.05, 1.0), "1 s": (1.0, 1.0)}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.repush_rate", description=__doc__)
    parser.add_argument("--rate", type=int, default=150, help="requests a minute")
    parser.add_argument("--records", type=int, default=200, choices=range(2, 601), metavar="2..600")
    arguments = parser.parse_args()
    with run_mongod(find_program("mongod")) as uri:
        with MongoClient(uri) as client:
            client.epic.epic.insert_many(map(convert_to_bson, generate_corpus(DEMO)))
        for name, seconds in LATENCY_RANGES.items():
            arrivals, limiter = measure_arrivals(uri, seconds, arguments.rate, arguments.records)
            rate = 60 * (len(arrivals) - 1) / (max(arrivals) - min(arrivals))
            print(
                f"responses take {name}: {len(arrivals)} pushes at {rate:.1f} a minute, "
                f"{rate / arguments.rate:.1%} of the set rate, {limiter.throttled} throttled",
                flush=True,
            )


def measure_arrivals(uri, latency_range, rate, records):
    app, arrivals, rng = Flask(__name__), [], random.Random(0)
    (limiter := FixedWindowLimiter(300)).attach(app, advertise=False)

    @app.put("/eagle/comments/<record_id>")
    def handle_push(record_id):
        arrivals.append(time.monotonic())
        time.sleep(rng.uniform(*latency_range))
        return {"id": record_id, "action": "upsert"}

    with serve_app(app) as url, tempfile.TemporaryDirectory() as runs_root:
        env = {name: value for name, value in os.environ.items() if not is_setting(name)}
        env.update(
            MONGODB_URI=uri, DEMI_API_BASE=url, DEMI_APIM_KEY="any-key", OPSLIB_RUNS=runs_root
        )
        flags = ["--kind", "comment", "--live", "--rate", str(rate), "--limit", str(records)]
        command = [sys.executable, "-m", "opslib", "repush", *flags]
        process = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if process.returncode:
        sys.exit(process.stderr + process.stdout)
    return arrivals, limiter


if __name__ == "__main__":
    main()
