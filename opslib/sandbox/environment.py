"""A complete environment on loopback: a fake eagle-api, a fake DEMI and a real MongoDB."""

import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import chain, groupby
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory

from flask import Flask

from opslib.common.clock import Clock
from opslib.demi.sqlite import SqliteStore
from opslib.extract.snapshot_file import Side, read_snapshot
from opslib.model.kinds import KINDS, Kind
from opslib.model.values import Record
from opslib.runs.checkpoints import DEFAULT_STATE_FILE
from opslib.sandbox import fake_demi, fake_eagle, fake_public
from opslib.sandbox.corpus import DEMO, generate_corpus
from opslib.sandbox.drift import get_first_notification, inject_id_collision, simulate_lost_pushes
from opslib.sandbox.mongod import MongoBackedCollection, run_mongod
from opslib.sandbox.owned_rows import add_owned_rows
from opslib.sandbox.rate_limit import FixedWindowLimiter
from opslib.sandbox.seed import build_mirror_rows, load_rows
from opslib.sandbox.wsgi_server import serve_app
from opslib.settings import SQLITE_PREFIX

UNSET_VARIABLES = ("OPSLIB_ALERT_WEBHOOK", "MONGODB_SERVICE_HOST")
"""If set, these would connect a sandbox run to a real system."""


@dataclass(frozen=True)
class Sandbox:
    directory: Path
    """Deleted when the sandbox closes."""
    records: list[Record]
    """Eagle's initial records."""
    collection: MongoBackedCollection
    store: SqliteStore
    variables: dict[str, str]
    """The environment variables that select the sandbox."""
    _exit_stack: ExitStack

    def start_mongodb(self) -> None:
        """Serve Eagle's records from a real mongod, if there is one on PATH."""
        if not self.variables["MONGODB_URI"] and (program := shutil.which("mongod")):
            uri = self._exit_stack.enter_context(run_mongod(program)) + "/epic"
            self._exit_stack.enter_context(self.collection.connect_mongodb(uri))
            self.variables["MONGODB_URI"] = uri
            del self.variables["OPSLIB_SOURCE"]  # either source works now

    def inject_drift(self) -> str:
        """Inject drift, and return the id of the notification whose comments it hides."""
        notification_id = get_first_notification(self.records)
        inject_id_collision(self.store, self.records, notification_id)
        simulate_lost_pushes(self.collection)
        return notification_id

    @contextmanager
    def patch_environment(self) -> Iterator[None]:
        """Select the sandbox in this process and in its child processes."""
        previous_variables = dict(os.environ)
        os.environ.update(self.variables)
        for name in UNSET_VARIABLES:
            os.environ.pop(name, None)
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(previous_variables)


@contextmanager
def open_sandbox(*, seeded: Collection[Kind] = KINDS.values()) -> Iterator[Sandbox]:
    """Serve a synthetic Eagle. The mirror starts with the kinds in `seeded`.

    A mirror with every kind also has rows that DEMI and ENGAGE own.
    """
    records = generate_corpus(DEMO)
    with ExitStack() as stack:
        directory, store = _create_mirror(stack)
        rows = build_mirror_rows(records)
        load_rows(store, ((kind.container, row) for kind, row in rows if kind in seeded))
        if all(kind in seeded for kind in KINDS.values()):
            add_owned_rows(store)
        collection = MongoBackedCollection(records)
        app = fake_eagle.create_app(collection, limiter=FixedWindowLimiter())
        variables = _start_servers(stack, directory, store, app)
        yield Sandbox(directory, records, collection, store, variables, stack)


@contextmanager
def open_snapshot_sandbox(path: Path) -> Iterator[Sandbox]:
    """Serve a private copy of the snapshot at `path`, which is only read."""
    records: list[Record] = []
    with ExitStack() as stack:
        directory, store = _create_mirror(stack)
        for (side, kind), batches in groupby(read_snapshot(path), attrgetter("side", "kind")):
            items = chain.from_iterable(batch.items for batch in batches)
            if side is Side.DEMI:
                store.import_rows(kind.container, items)
            else:
                records += (item | {"_schemaName": kind.dataset or "Comment"} for item in items)
        collection = MongoBackedCollection(records)
        app = fake_eagle.create_app(collection, is_snapshot=True)
        variables = _start_servers(stack, directory, store, app)
        # Its runs name real records, and their journals contain unmasked rows.
        (directory / "runs").mkdir()
        variables["OPSLIB_RUNS"] = str(directory / "runs")
        yield Sandbox(directory, records, collection, store, variables, stack)


def _create_mirror(stack: ExitStack) -> tuple[Path, SqliteStore]:
    directory = Path(stack.enter_context(TemporaryDirectory(prefix="opslib-sandbox-")))
    return directory, stack.enter_context(closing(SqliteStore.create(_get_mirror_path(directory))))


def _get_mirror_path(directory: Path) -> Path:
    return directory / "mirror.sqlite"


def _start_servers(
    stack: ExitStack, directory: Path, store: SqliteStore, eagle_app: Flask
) -> dict[str, str]:
    """Serve `eagle_app` and DEMI's two APIs, and return the variables that select the sandbox."""
    key = secrets.token_hex(16)
    push_handler = fake_demi.FakePushHandler(store, Clock())
    push_handler.search_index = search_index = fake_public.SearchIndex(store)
    gateway_app = fake_demi.create_app(
        push_handler, key=key, limiter=FixedWindowLimiter(fake_demi.GATEWAY_LIMIT)
    )
    public_app = fake_public.create_app(store, search_index, Clock())
    stack.enter_context(fake_public.schedule_indexer(search_index, Clock()))
    return {
        "EAGLE_API_BASE": f"{stack.enter_context(serve_app(eagle_app))}/api/public",
        "COSMOS_ENDPOINT": f"{SQLITE_PREFIX}{_get_mirror_path(directory)}",
        "DEMI_API_BASE": stack.enter_context(serve_app(gateway_app)),
        "DEMI_APIM_KEY": key,
        "DEMI_PUBLIC_BASE": f"{stack.enter_context(serve_app(public_app))}/api",
        "MONGODB_URI": "",  # empty counts as unset, and overrides a real one
        "OPSLIB_SOURCE": "api",
        "OPSLIB_BACKFILL_STATE": str(directory / DEFAULT_STATE_FILE),
        "XDG_STATE_HOME": str(directory / "state"),
    }
