"""A real mongod, from PATH or else from conda-forge."""

import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager

from pymongo import MongoClient

from opslib.sandbox import mongod
from tests.support.servers.port_forward import forward_port
from tests.support.servers.tools import find_program, run_process


def run_mongod(*options):
    return mongod.run_mongod(find_program("mongod"), *options)


@contextmanager
def create_scratch_collection(server_uri, documents):
    """Yield the URI of a new database, and its collection `epic` with the BSON `documents`."""
    name = f"test-{uuid.uuid4().hex[:12]}"
    with MongoClient(server_uri) as client:
        client[name].epic.insert_many(documents)
        try:
            yield f"{server_uri}/{name}", client[name].epic
        finally:
            client.drop_database(name)


@contextmanager
def run_replica_set():
    """Yield the port of a one-member replica set whose advertised address is closed.

    That is how production's looks through a port-forward: it advertises its in-cluster name.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="opslib-mongod-") as directory:
        command = [find_program("mongod"), "--dbpath", directory, "--replSet", "rs0"]
        command += ["--bind_ip", "127.0.0.1", "--port", str(port), "--nounixsocket"]
        command += ["--wiredTigerCacheSizeGB", "0.25"]
        with (
            run_process(command, stdout=subprocess.DEVNULL),
            MongoClient("127.0.0.1", port, directConnection=True) as client,
            forward_port(port) as advertised,
        ):
            members = [{"_id": 0, "host": f"127.0.0.1:{advertised.port}"}]
            client.admin.command("replSetInitiate", {"_id": "rs0", "members": members})
            while not client.admin.command("hello")["isWritablePrimary"]:
                time.sleep(0.05)
            advertised.is_open = False
            yield port
