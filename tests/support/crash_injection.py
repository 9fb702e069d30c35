"""Stops a job at a chosen write.

`python -m tests.support.crash_injection` runs a repair that hangs in the middle of its
first document move, and prints "stalled" at that point.
"""

import threading
from contextlib import suppress

from opslib import OpsError, Repair, StoreError
from opslib.common.clock import Clock
from opslib.demi.store import WriteResult, open_store
from opslib.settings import MirrorSettings
from tests.support.stores import SpyStore

CRASH_POINTS = ("before send", "after commit")
CRASH_MESSAGE = "Injected crash."


class CrashInjector(SpyStore):
    """Sends writes one by one, calls `observe()` after each, and crashes at `write_index`.

    After one of CRASH_POINTS, every write fails. With "response lost", the write is committed and
    the job continues with the conflict that its retry gets.
    """

    def __init__(self, store, *, write_index=None, crash_point=None, observe=lambda: None):
        super().__init__(store)
        self.count = 0
        self._write_index, self._crash_point, self._observe = write_index, crash_point, observe
        self._has_crashed = False

    def write_batch(self, container, partition, writes):
        with self._lock:
            return [self._write_one(container, partition, write) for write in writes]

    def _write_one(self, container, partition, write):
        crash_point = self._crash_point if self.count == self._write_index else None
        self._crash_if(crash_point == "before send")
        [result] = self._store.write_batch(container, partition, [write])
        self.count += 1
        self._observe()
        self._crash_if(crash_point == "after commit")
        return WriteResult("conflict") if crash_point == "response lost" else result

    def _crash_if(self, condition):
        self._has_crashed |= condition
        if self._has_crashed:
            raise StoreError(CRASH_MESSAGE)


def run_until_crash(job, crash_injector, **parameters):
    """Run a job live until it crashes, and return the run's name."""
    run = job.start(store=crash_injector, live=True, **parameters)
    with suppress(OpsError):
        run.run_remaining_steps()
    assert run.result.verdict.startswith(CRASH_MESSAGE)
    return run.result.run


def restore_rows(environment, snapshot):
    """Make the mirror store the rows of `snapshot` again."""
    current = environment.take_snapshot()
    differing_rows = {
        (address[0], address[2])
        for address in {*current, *snapshot}
        if current.get(address) != snapshot.get(address)
    }
    for container, row_id in differing_rows:
        environment.remove_row(container, row_id)
    for (container, _, row_id), row in snapshot.items():
        if (container, row_id) in differing_rows:
            environment.add_row(container, row)


def _block_delete(container, writes):
    if container == "documents" and writes[0].operation == "delete":
        print("stalled", flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    mirror = open_store(MirrorSettings.load(), Clock())
    Repair.run(store=SpyStore(mirror, before=_block_delete), live=True, hide_unpublished=True)
