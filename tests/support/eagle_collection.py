"""Eagle's records, with the edits that only tests make."""

from opslib.sandbox.record_collection import RecordCollection


class EditableCollection(RecordCollection):
    def delete_record(self, record_id):
        """Remove a record. Raises KeyError if there is none."""
        with self._lock:
            del self._records[record_id]
            self._views.clear()
