"""Serve a WSGI app on loopback, in the background."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from wsgiref.types import WSGIApplication

from cheroot import wsgi
from cheroot.server import HTTPConnection

THREADS = 32  # above any opslib client's concurrency, so that slow responses overlap


class _Connection(HTTPConnection):
    def close(self) -> None:
        # After a client disconnects, cheroot would flush the unsent response to a closed socket.
        with suppress(OSError, ValueError):
            self.wfile.close()
        super().close()


@contextmanager
def serve_app(app: WSGIApplication) -> Iterator[str]:
    """Serve `app` on a free loopback port, with keep-alive, and yield its base URL."""
    server = wsgi.Server(
        ("127.0.0.1", 0), app, numthreads=THREADS, request_queue_size=128, shutdown_timeout=1
    )
    server.ConnectionClass = _Connection
    server.keep_alive_conn_limit = THREADS
    server.expiration_interval = 0.05  # also how soon the server notices that it was stopped
    server.prepare()
    thread = threading.Thread(target=server.serve, name="sandbox-server", daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.bind_addr[1]}"
    finally:
        server.stop()
        thread.join()
