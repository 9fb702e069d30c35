"""What a plan asks the writer to do for one record."""

from dataclasses import dataclass

from opslib.model.kinds import Kind
from opslib.model.values import Row

Address = tuple[object, str]
"""A row's partition and id."""


@dataclass(frozen=True, slots=True)
class Change:
    """The rows stored for one record, as they were read and as they should be.

    A row that is only in `after` is created, and one that is only in `before` is deleted.
    """

    kind: Kind
    key: str
    before: tuple[Row, ...]
    after: tuple[Row, ...]

    def get_address(self, row: Row) -> Address:
        return self.kind.get_partition_key(row), row["id"]

    def get_replaced_row(self, row: Row) -> Row | None:
        """Return the row in `before` with the same partition and id as `row`."""
        return next(
            (old for old in self.before if self.get_address(old) == self.get_address(row)), None
        )

    @property
    def removed_rows(self) -> list[Row]:
        kept = [self.get_address(row) for row in self.after]
        return [old for old in self.before if self.get_address(old) not in kept]

    @property
    def row_pairs(self) -> list[tuple[Row, Row]]:
        """Each row in `before`, with the row that it becomes or is merged into."""
        if len(self.before) == len(self.after):
            return list(zip(self.before, self.after, strict=True))
        rows_by_id = {row["id"]: row for row in self.after}
        return [(old, rows_by_id.get(old["id"], self.after[0])) for old in self.before]
