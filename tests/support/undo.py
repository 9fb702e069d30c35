"""Compares mirrors by content, ignoring when and by which run a row was written."""

_WRITE_METADATA_FIELDS = ("_etag", "_ts", "parentStampedAt", "parentFieldsVersion", "itemHash")
_CLEARED_FLAGS = {"parentFieldsPending": False, "parentFieldsPendingAt": None}


def get_content(environment, *ignored):
    """Return every row, without etags, chunk restamp fields and cleared flags."""
    return {
        address: {
            field: value
            for field, value in row.items()
            if field not in (*_WRITE_METADATA_FIELDS, *ignored)
            and (field, value) not in _CLEARED_FLAGS.items()
        }
        for address, row in environment.take_snapshot().items()
    }
