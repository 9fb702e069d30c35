"""Seeded random edits to the mirror's rows, as staff, ENGAGE and failed writes make them."""

from itertools import count
from uuid import UUID

from tests.support import oracle, staff_writes
from tests.support.environment import PRIVATE, PUBLIC
from tests.support.random_mutations import RandomMutator

_CHILD_CONTAINERS = ("documents", "commentPeriods", "comments")
_ACLS = (PUBLIC, ["staff"], ["staff", "idir"], ["sysadmin"], ["team"])


class MirrorMutator(RandomMutator):
    """After `inject_drift`, the mirror always has these faults, besides the random ones."""

    def __init__(self, environment, seed):
        super().__init__(environment, seed)
        self.owned_leak_keys = set()
        """The keys of public rows that DEMI or ENGAGE owns, under a private parent."""
        self.orphan_comment = None
        """The public row of a comment that Eagle lacks, and whose period has no row."""
        self._row_numbers = count(100)
        self._original_rows = {name: environment.list_rows(name) for name in _CHILD_CONTAINERS}

    def inject_drift(self):
        super().inject_drift()
        mutations = (self._change_access, self._remove_row, self._take_over_row, self._copy_row)
        for mutate in self.random.choices(mutations, (3, 2, 2, 1), k=self.random.randint(2, 6)):
            container = self.random.choice(_CHILD_CONTAINERS)
            if row := self._choose_mirrored_row(container):
                mutate(container, row)
                self.log.append(f"{mutate.__name__[1:]} {container} {row['id']}")
        self._add_orphan_comment()
        self._add_owned_leaks()
        self._add_unpushed_organization()

    def _choose_mirrored_row(self, container):
        """Return a row that is stored once and is not owned, or None."""
        rows = [row for row in self.list_unique_rows(container) if not oracle.is_owned(row)]
        return self.random.choice(rows or [None])

    def _change_access(self, container, row):
        self.environment.edit_row(container, row["id"], read=self.random.choice(_ACLS))

    def _remove_row(self, container, row):
        self.environment.remove_row(container, row["id"])

    def _take_over_row(self, container, row):
        staff_writes.edit_content(self.environment.demi, container, row["id"])

    def _copy_row(self, container, row):
        """Store the row under a second parent too, as an interrupted move does."""
        field, parents = (
            ("periodId", "commentPeriods") if "periodId" in row else ("projectId", "projects")
        )
        parent_ids = {parent["id"] for parent in self.environment.list_rows(parents)} - {row[field]}
        if parent_ids:
            self.environment.add_row(
                container, row | {field: self.random.choice(sorted(parent_ids))}
            )

    def _add_orphan_comment(self):
        environment = self.environment
        project = self.random.choice(
            [
                p
                for p in environment.records
                if p["_schemaName"] == "Project" and oracle.is_record_public(p)
            ]
        )
        period_id, _ = self._add_record(
            self._get_original_record("CommentPeriod") | {"project": project["_id"]}
        )
        comment_id = f"{period_id[:8]}ef{next(self._row_numbers):014x}"
        self.orphan_comment = self._original_rows["comments"][0] | {
            "id": comment_id,
            "eagleId": comment_id,
            "periodId": period_id,
            "projectId": environment.get_project_row(project["_id"])["id"],
        }
        environment.add_row("comments", self.orphan_comment)
        self.log.append(f"orphan comment {comment_id} of period {period_id}")

    def _add_owned_leaks(self):
        """Add two rows: one without an `eagleId`, and one with that of a mirrored row."""
        for has_eagle_id in (False, True):
            container = self.random.choice(_CHILD_CONTAINERS)
            template = self._choose_mirrored_row(container) or self._original_rows[container][0]
            owner, number = self.random.choice(("demi", "engage")), next(self._row_numbers)
            row = (
                template
                | self._choose_private_placement(container)
                | {
                    "id": f"engage-{number}" if owner == "engage" else str(UUID(int=number)),
                    "eagleId": template["id"] if has_eagle_id else None,
                    "sourceSystem": owner,
                    "sources": {owner: {"read": PUBLIC}},
                    "read": PUBLIC,
                    "isPublished": True,
                }
            )
            self.environment.add_row(container, row)
            self.owned_leak_keys.add(row["eagleId"] or row["id"])
            self.log.append(f"add owned row {container} {row['id']} with eagleId {row['eagleId']}")

    def _choose_private_placement(self, container):
        projects = self.environment.list_rows("projects", isPublished=False)
        project_id = self.random.choice(sorted(row["id"] for row in projects))
        if container != "comments":
            return {"projectId": project_id}
        period = self._original_rows["commentPeriods"][0] | {
            "id": f"engage-{next(self._row_numbers)}",
            "eagleId": None,
            "sourceSystem": "engage",
            "sources": {"engage": {"read": PRIVATE}},
            "projectId": project_id,
            "read": ["staff"],
            "isPublished": False,
        }
        self.environment.add_row("commentPeriods", period)
        return {"projectId": project_id, "periodId": period["id"]}

    def _add_unpushed_organization(self):
        """Every job that writes has to create this row."""
        self._add_record(self._get_original_record("Organization"))

    def _get_original_record(self, schema):
        return next(r for r in self.environment.records if r["_schemaName"] == schema)
