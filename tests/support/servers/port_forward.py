"""TCP servers on loopback: a port-forward, and a base for scripted responses."""

import socket
import threading
from contextlib import contextmanager, suppress
from socketserver import ThreadingTCPServer
from types import SimpleNamespace


@contextmanager
def serve_tcp(handle_connection):
    """Yield the port of a server that calls `handle_connection(socket)` for each client."""

    def handle_request(connection, address, server):
        with suppress(OSError):  # The client disconnected.
            handle_connection(connection)

    with ThreadingTCPServer(("127.0.0.1", 0), handle_request) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@contextmanager
def forward_port(target_port):
    """Yield an object with `port`. Setting its `is_open` to False drops new connections."""
    state = SimpleNamespace(is_open=True)
    with serve_tcp(lambda client: state.is_open and relay_to_port(client, target_port)) as port:
        state.port = port
        yield state


def relay_to_port(client, target_port):
    """Copy bytes both ways between the socket `client` and a loopback port, until one closes."""
    with socket.create_connection(("127.0.0.1", target_port)) as upstream:
        threading.Thread(target=_copy_bytes, args=(upstream, client), daemon=True).start()
        _copy_bytes(client, upstream)


def _copy_bytes(source, destination):
    with suppress(OSError):
        while chunk := source.recv(65536):
            destination.sendall(chunk)
        destination.shutdown(socket.SHUT_WR)
