"""Loopback WSGI servers that tests reuse, because starting one takes longer than most tests."""

from contextlib import ExitStack, contextmanager

from opslib.sandbox.wsgi_server import serve_app

_idle_servers = []
_running_servers = ExitStack()
stop_pooled_servers = _running_servers.close


class _PooledServer:
    def __init__(self):
        self.app = None
        self.url = _running_servers.enter_context(serve_app(self._dispatch_request))

    def _dispatch_request(self, environ, start_response):
        return self.app(environ, start_response)


@contextmanager
def serve_on_pooled_server(app):
    """Serve `app` and yield its base URL. After the block, the URL may serve another app."""
    server = _idle_servers.pop() if _idle_servers else _PooledServer()
    server.app = app
    try:
        yield server.url
    finally:
        _idle_servers.append(server)
