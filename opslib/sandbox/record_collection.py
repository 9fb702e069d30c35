"""The records that the fake eagle-api serves."""

import copy
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, cast

from opslib.model.values import Record

MAX_CACHED_VIEWS = 64


class StoredText(str):
    """An id or a date that MongoDB stores as text. A filter on its usual type misses it."""

    __slots__ = ()


class RecordCollection:
    """Eagle's one collection, in memory and in insertion order. It may change while served."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._records = {record["_id"]: record for record in records}
        self._views: dict[Hashable, object] = {}
        self._lock = threading.RLock()

    def refresh_records(self) -> None:
        """Load the changes that other processes made. An in-memory collection has none."""

    def get_record(self, record_id: str) -> Record | None:
        """Return a copy of the record, published or not."""
        return copy.deepcopy(self._records.get(record_id))

    def list_records(self, schema_name: str) -> list[Record]:
        """Return every record of one schema, published or not. They are not copies."""
        with self._lock:
            return [row for row in self._records.values() if row["_schemaName"] == schema_name]

    def put_record(self, record: Record) -> None:
        """Add a record, or replace the one with its `_id`."""
        with self._lock:
            self._records[record["_id"]] = copy.deepcopy(record)
            self._views.clear()

    def update_record(self, record_id: str, /, **fields: Any) -> None:
        """Set fields of a record. Raises KeyError if there is none."""
        with self._lock:
            self.refresh_records()
            self.put_record(self._records[record_id] | fields)

    def find_records(self, schema_name: str, field: str, ids: Iterable[str]) -> list[Record]:
        """Return the records of one schema whose `field` is one of the ObjectIds in `ids`."""
        index = self.get_view(
            ("index", schema_name, field), lambda: self._build_index(schema_name, field)
        )
        matches = sorted(match for value in set(ids) for match in index.get(value, ()))
        return [record for _, record in matches]

    def get_view[T](self, key: Hashable, build_view: Callable[[], T]) -> T:
        """Return `build_view()`, from an LRU cache that any change to a record clears."""
        with self._lock:
            view = self._views.pop(key) if key in self._views else build_view()
            self._views[key] = view  # the most recently used is last
            if len(self._views) > MAX_CACHED_VIEWS:
                del self._views[next(iter(self._views))]
            return cast(T, view)

    def _build_index(self, schema_name: str, field: str) -> dict[str, list[tuple[int, Record]]]:
        index = defaultdict(list)
        for position, record in enumerate(self.list_records(schema_name)):
            if type(value := record.get(field)) is str:
                index[value].append((position, record))
        return index
