"""A store that lets a test act just before or after a job writes."""

import threading


class SpyStore:
    """Calls `before(container, writes)` ahead of each write, and `after` once it is committed.

    One write runs at a time, so that a hook sees no concurrent write.
    """

    def __init__(self, store, *, before=None, after=None):
        self._store = store
        self._before = before or (lambda container, writes: None)
        self._after = after or (lambda container, writes: None)
        self._lock = threading.Lock()

    def __getattr__(self, name):
        return getattr(self._store, name)

    def write_batch(self, container, partition, writes):
        with self._lock:
            self._before(container, writes)
            results = self._store.write_batch(container, partition, writes)
            self._after(container, writes)
            return results


def call_once_for(row_id, action):
    """A hook that calls `action()` the first time that this row is written."""
    pending = [action]

    def hook(container, writes):
        if pending and any(write.id == row_id for write in writes):
            pending.pop()()

    return hook
