"""The Cosmos DB test server (see server.js), and scratch databases with DEMI's containers."""

import base64
import hashlib
import os
import shutil
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path

import httpx
from azure.cosmos import CosmosClient, PartitionKey

from tests.support.servers.tools import ensure_installed, find_program, run_server

SERVER_DIRECTORY = Path(__file__).parent
KEY = base64.b64encode(b"the test server accepts any key").decode()
CONTAINERS = {
    "projects": "/id",
    "documents": "/projectId",
    "chunks": "/documentId",
    "lists": "/kind",
    "notifications": "/id",
    "updates": "/id",
    "commentPeriods": "/projectId",
    "comments": "/periodId",
}


@contextmanager
def run_cosmos(*, latency=0.0):
    """Yield the URL of an empty server that adds `latency` seconds to each response."""
    version = hashlib.sha256((SERVER_DIRECTORY / "package-lock.json").read_bytes()).hexdigest()[:8]
    modules = ensure_installed(f"cosmos-{version}", _install_modules) / "node_modules"
    command = [find_program("node"), SERVER_DIRECTORY / "server.js", str(latency * 1000)]
    with run_server(command, env=os.environ | {"NODE_PATH": str(modules)}) as url:
        yield url


def get_cosmos_stats(url):
    """The test server's counters (see stats.js). This request is not counted."""
    return httpx.get(f"{url}/_stats", trust_env=False, timeout=60).json()


def configure_gateway(env, **options):
    """Turn on gateway.js for the database that `env` selects, and return its counters."""
    url = f"{env['COSMOS_ENDPOINT']}/_gateway/{env['COSMOS_NOSQL_DATABASE']}"
    return httpx.post(url, json=options, trust_env=False, timeout=60).json()


def connect_client(endpoint, key=KEY):
    # The test server advertises an https address on which it does not listen.
    return CosmosClient(endpoint, key, enable_endpoint_discovery=False)


@contextmanager
def create_scratch_database(endpoint, key=KEY):
    """Make a database with DEMI's containers, yield the variables that select it, and drop it."""
    name = f"opslib-test-{uuid.uuid4().hex[:12]}"
    with connect_client(endpoint, key) as client:
        database = client.create_database(name)
        try:
            for container, path in CONTAINERS.items():
                database.create_container(container, PartitionKey(path))
            yield {"COSMOS_ENDPOINT": endpoint, "COSMOS_KEY": key, "COSMOS_NOSQL_DATABASE": name}
        finally:
            client.delete_database(name)


def _install_modules(directory):
    for name in ("package.json", "package-lock.json"):
        shutil.copy(SERVER_DIRECTORY / name, directory)
    path = (
        f"{find_program('node').parent}{os.pathsep}{os.environ['PATH']}"  # npm looks for node there
    )
    command = [find_program("npm"), "ci", "--ignore-scripts", "--no-audit", "--no-fund"]
    subprocess.run(command, cwd=directory, env=os.environ | {"PATH": path}, check=True)
