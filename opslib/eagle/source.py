"""The interface to Eagle's published records, implemented over eagle-api and over MongoDB."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from opslib.common.clock import Clock
from opslib.model.findings import AbsenceReason
from opslib.model.kinds import UPDATES, Kind
from opslib.model.values import Record, is_object_id
from opslib.rules.mappings import map_images
from opslib.settings import EagleSettings, get_source_settings_type
lazy from opslib.eagle.api.source import ApiSource
lazy from opslib.eagle.mongo.source import MongoSource

COMMENT_FIELDS = (
    *("author", "comment", "commentId", "dateAdded", "datePosted", "dateUpdated", "documents"),
    *("isAnonymous", "location", "period", "proponentStatus", "submittedCAC"),
    "valuedComponents",
)
"""The comment fields that a source requests, besides `_id` and `read`. None is a staff note."""


@dataclass(frozen=True)
class SourceInfo:
    name: Literal["api", "mongodb"]
    identity: str
    """Identifies the Eagle instance, without credentials. Stable across runs."""
    recent_push_seconds: float
    """A returned record may be older than a push this long before the request."""


@dataclass(frozen=True)
class SourceUsage:
    requests: int = 0
    throttled: int = 0
    """The number of HTTP 429 responses."""
    waited_seconds: float = 0.0


@dataclass
class RecordBatch:
    """Published records, with the read status of the parents that were queried."""

    records: list[Record] = field(default_factory=list)
    total: int = 0
    """The expected record count of the whole scan, or 0 if it is not known in advance."""
    completed_parents: list[str] = field(default_factory=list)
    """Parent keys whose last record is in this batch or an earlier one."""
    failed_parents: dict[str, str] = field(default_factory=dict)
    """Parent key to error message. The records under such a parent are unknown, not absent."""
    unknown_keys: dict[str, str] = field(default_factory=dict)
    """From `get_records` only: requested key to the reason why it may exist although not returned.

    It includes every missing key that has a hinted parent in `failed_parents`.
    """


class Source(Protocol):
    """Returns published records only, as JSON with lower-case ids. Thread-safe."""

    @property
    def info(self) -> SourceInfo: ...

    @property
    def usage(self) -> SourceUsage: ...

    def scan_records(
        self, kind: Kind, *, parent_keys: Collection[str] | None = None
    ) -> Iterator[RecordBatch]:
        """Yield each published record of `kind` once, or those under `parent_keys`.

        Each of `parent_keys` that is an ObjectId is reported once, as completed or as failed.
        Without `parent_keys`, comments are those of the published periods. Any other incomplete
        read raises ReadError. eagle-api lists no Update image, so a scan has only those that a
        published Update names.
        """

    def get_records(
        self, kind: Kind, parent_hints: Mapping[str, Collection[str]]
    ) -> Iterator[RecordBatch]:
        """Yield the published records whose keys are in `parent_hints`, in any letter case.

        The values are the parent keys under which each record is expected, and may be empty.
        A record under another parent is found too; a comment only if that period is published.
        An Update image is returned if eagle-api serves it by id, even if no Update names it.
        A key that is in no batch's `records` or `unknown_keys` is not published.
        """

    def count_records(self, kind: Kind) -> int:
        """Return the number of records that `scan_records(kind)` yields, less Update images."""

    def get_absence_reasons(
        self,
        kind: Kind,
        keys: Collection[str],
        *,
        parent_hints: Mapping[str, Collection[str]] | None = None,
    ) -> dict[str, AbsenceReason]:
        """Return why each of `keys` was not returned. Empty if the source cannot tell.

        MOVED means that the record is published under a parent that was not scanned, or that it
        is hidden only by a new parent, which is not among its `parent_hints`.
        """

    def get_clock_offset(self) -> float:
        """Return the server's time minus the time of the source's `Clock`, in seconds."""

    def verify_identity(self) -> None:
        """Raise UsageError if the server is no longer the one that `info.identity` names."""

    def close(self) -> None: ...


def remove_anonymous_author(comment: Record) -> None:
    """Delete `author` unless `isAnonymous` is exactly false: DEMI's default is anonymous."""
    if comment.get("isAnonymous") is not False:
        comment.pop("author", None)


def is_update_image(document: Record) -> bool:
    """Return whether search omits this document as an Update's image. Search ignores case."""
    return str(document.get("documentSource")).upper() == "UPDATE"


def scan_image_ids(source: Source) -> set[str]:
    """Return the ids of the documents that the published Updates name as their images."""
    updates = (update for batch in source.scan_records(UPDATES) for update in batch.records)
    return normalize_keys(
        image["document"]
        for fields in map(map_images, updates)
        for image in (fields["featuredImage"], *fields["images"])
        if image
    )


def normalize_keys(keys: Iterable[str | None]) -> set[str]:
    """Return the ObjectIds among `keys`, in lower case. No other key can name an Eagle record."""
    return {key.lower() for key in keys if key and is_object_id(key)}


def open_source(clock: Clock) -> Source:
    """Raises UsageError if the selected source's settings are missing or invalid."""
    settings = get_source_settings_type().load()
    if isinstance(settings, EagleSettings):
        return ApiSource(settings, clock)
    return MongoSource(settings, clock)
