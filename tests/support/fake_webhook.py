"""A fake chat webhook."""

import json
from contextlib import contextmanager

from opslib.sandbox.wsgi_server import serve_app

TOKEN = "T0ken-in-the-webhook-path"


@contextmanager
def serve_webhook(status="200 OK"):
    """Yield the webhook's URL and the list of posts: each one's `text`, or else its JSON body."""
    posts = []

    def handle_request(environ, start_response):
        body = json.loads(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])))
        posts.append(body.get("text", body))
        start_response(status, [])
        return [b""]

    with serve_app(handle_request) as url:
        yield f"{url}/hooks/{TOKEN}", posts
