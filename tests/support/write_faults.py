"""Stops a job at a chosen write, with a real signal or with a failure of the store or gateway."""

import os
import signal
import threading
from contextlib import contextmanager

from opslib import StoreError
from opslib.demi.store import PartialBatchError
from tests.support.stores import SpyStore

SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")
FAULTS = (*SIGNALS, "outage", "response lost")
"""After an outage starts, no write commits. A lost response is an outage after one more commit."""


@contextmanager
def use_default_signal_handlers():
    """A test runner in the background or under nohup inherits ignored signals."""
    handlers = {
        signal.SIGINT: signal.default_int_handler,
        signal.SIGTERM: signal.SIG_DFL,
        signal.SIGHUP: signal.SIG_DFL,
    }
    previous_handlers = {number: signal.signal(number, h) for number, h in handlers.items()}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


class WriteFault:
    """Injects `name`, one of FAULTS, at write number `write_index`. By default it only counts."""

    def __init__(self, name=None, write_index=None):
        self.name, self.write_index = name, write_index
        self.write_count = 0
        self._is_unavailable = False
        self._lock = threading.Lock()

    def send_write(self, commit):
        """Return `commit()`, or raise StoreError before or after calling it."""
        with self._lock:
            name = self.name if self.write_count == self.write_index else None
            self.write_count += 1
            if name in SIGNALS:
                os.kill(os.getpid(), signal.Signals[name])
            self._is_unavailable |= name == "outage"
            response = None if self._is_unavailable else commit()
            self._is_unavailable |= name == "response lost"
            if self._is_unavailable:
                raise StoreError("Injected failure.")
            return response


class FaultyStore(SpyStore):
    """Passes each write through `fault`, so that a batch can fail after a part has committed."""

    def __init__(self, store, fault):
        super().__init__(store)
        self._fault = fault

    def write_batch(self, container, partition, writes):
        results = {}
        for write in writes:
            try:
                [results[write.id]] = self._fault.send_write(
                    lambda write=write: self._store.write_batch(container, partition, [write])
                )
            except StoreError as error:
                raise (PartialBatchError(error, results) if results else error) from None
        return list(results.values())


class FaultyPushHandler:
    """Passes each push through `fault`, and responds to a failure as a gateway does."""

    def __init__(self, handler):
        self.fault = WriteFault()
        self._handler = handler

    def handle_push(self, *arguments):
        try:
            return self.fault.send_write(lambda: self._handler.handle_push(*arguments))
        except StoreError:
            return {"message": "Gateway timeout"}, 504
