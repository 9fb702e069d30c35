"""Lists of JSON values by key, in a temporary SQLite file, so that they take little memory."""

import sqlite3
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched, count
from typing import Any

from opslib.common.json import decode_json, encode_json

_BATCH_SIZE = 250


class Spool:
    """Only the keys are in memory. Thread-safe. The file is deleted with the object."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._value_ids: dict[str, tuple[int, ...]] = {}
        self._next_ids = count()
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.executescript(
            "PRAGMA journal_mode = OFF; CREATE TABLE spool (id INTEGER PRIMARY KEY, value BLOB)"
        )

    def append_values(self, items: Iterable[tuple[str, Any]]) -> None:
        """Append each value to the list of its key."""
        for batch in batched(items, _BATCH_SIZE, strict=False):
            with self._lock:
                rows = []
                for key, value in batch:
                    value_id = next(self._next_ids)
                    self._value_ids[key] = (*self._value_ids.get(key, ()), value_id)
                    rows.append((value_id, encode_json(value)))
                self._database.executemany("INSERT INTO spool VALUES (?, ?)", rows)

    def replace_values(self, values: Mapping[str, Any]) -> None:
        """Make each value the only one of its key."""
        self.remove_keys(values)
        self.append_values(values.items())

    def remove_keys(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._value_ids.pop(key, None)

    def list_keys(self) -> list[str]:
        return list(self._value_ids)

    def iterate_values(self, keys: Iterable[str] | None = None) -> Iterator[tuple[str, list[Any]]]:
        """Yield each of `keys` (default: all) with its list, which is empty for an unknown key."""
        for batch in batched(self.list_keys() if keys is None else keys, _BATCH_SIZE, strict=False):
            with self._lock:
                ids_by_key = [(key, self._value_ids.get(key, ())) for key in batch]
                value_ids = [value_id for _, ids in ids_by_key for value_id in ids]
                query = "SELECT * FROM spool WHERE id IN (SELECT value FROM json_each(?))"
                encoded = dict(self._database.execute(query, [str(value_ids)]))
            for key, ids in ids_by_key:
                yield key, [decode_json(encoded[value_id]) for value_id in ids]
