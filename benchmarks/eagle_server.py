"""The fake eagle-api as a separate process. Its one argument is a `Workload`, as JSON.

Prints its URL, and runs until its standard input closes. GET /_stats returns its counters.
POST /_limit turns on the workload's rate limit, with a new window.
"""

import gc
import json
import sys
import time

from werkzeug.wrappers import Request, Response

from opslib.sandbox.corpus import CorpusSize, generate_corpus
from opslib.sandbox.fake_eagle import create_app
from opslib.sandbox.rate_limit import FixedWindowLimiter
from opslib.sandbox.record_collection import RecordCollection
from opslib.sandbox.wsgi_server import serve_app


def create_counting_app(collection, workload):
    responses = []  # `append` is thread-safe.
    eagle_app = create_app(collection)

    @Request.application
    def handle_request(request):
        nonlocal eagle_app
        if request.path == "/_limit":
            limiter = FixedWindowLimiter() if workload["is_rate_limited"] else None
            eagle_app = create_app(collection, limiter=limiter)
            eagle_app.teardown_request(lambda _: time.sleep(workload["eagle_latency"]))
            return Response()
        if request.path == "/_stats":
            served_paths = [path for path, status in responses if status != 429]
            counters = {
                "requests": len(responses),
                "throttled": len(responses) - len(served_paths),
                "commentRequests": served_paths.count("/api/public/comment"),
            }
            return Response(json.dumps(counters))
        response = Response.from_app(eagle_app, request.environ)
        responses.append((request.path, response.status_code))
        return response

    return handle_request


def main(workload):
    records = generate_corpus(CorpusSize(**workload["corpus_size"]), workload["seed"])
    collection = RecordCollection(records)
    gc.freeze()  # A garbage collection over the whole corpus would appear as latency.
    with serve_app(create_counting_app(collection, workload)) as url:
        print(url, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
