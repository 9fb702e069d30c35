"""A seeded synthetic Eagle of any size, and the project rows that DEMI would store for it."""

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass

from opslib.model.values import Record
from opslib.sandbox.eagle_responses import flatten_project, is_public
from opslib.sandbox.record_factory import RecordFactory

COLLISION_COMMENTS = 88  # in the first notification's period
NOTIFICATION_DOCUMENTS = 5


@dataclass(frozen=True, kw_only=True)
class CorpusSize:
    """How many records of each kind Eagle publishes. About 2% more are unpublished."""

    projects: int
    notifications: int
    documents: int
    periods: int
    comments: int
    updates: int
    organizations: int
    list_items: int
    largest_partition: int  # documents under one project
    largest_period: int  # comments in one period; a quarter of the periods have none
    update_images: int = 0  # in addition to `documents`

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value < (minimum := 0 if name == "update_images" else 1):
                raise ValueError(f"A corpus needs {name} of at least {minimum}, not {value}.")


DEMO = CorpusSize(
    projects=12,
    notifications=3,
    documents=300,
    periods=25,
    comments=600,
    updates=30,
    organizations=20,
    list_items=20,
    largest_partition=110,
    largest_period=130,
    update_images=4,
)


def generate_corpus(corpus_size: CorpusSize, seed: int = 0) -> list[Record]:
    """Return Eagle's records as plain JSON: the published ones kind by kind, then the unpublished.

    Every published record has published ancestors. The first period and the first documents
    belong to the first notification.
    """
    factory = RecordFactory(seed)
    lists = [factory.create_list_item(number) for number in range(corpus_size.list_items)]
    organizations = [
        factory.create_organization(number) for number in range(corpus_size.organizations)
    ]
    projects = [factory.create_project() for _ in range(corpus_size.projects)]
    notifications = [factory.create_notification() for _ in range(corpus_size.notifications)]
    documents = list(_generate_documents(factory, corpus_size, projects, notifications))
    periods = list(_generate_periods(factory, corpus_size, projects, notifications))
    comments = list(_generate_comments(factory, corpus_size, periods))
    updates = [
        factory.create_update(
            None if number % 12 == 5 else factory.random.choice(projects), legacy=number % 4 == 2
        )
        for number in range(corpus_size.updates)
    ]
    unpublished = _generate_unpublished(factory, corpus_size, projects, periods)
    # Generated last, so that their count changes no other id. Inserted in the middle, so that the
    # first and the last documents are ones that search lists.
    middle = len(documents) // 2
    documents[middle:middle] = _attach_update_images(factory, corpus_size.update_images, updates)
    published = [
        lists,
        organizations,
        projects,
        notifications,
        documents,
        periods,
        comments,
        updates,
    ]
    return [record for kind in (*published, unpublished) for record in kind]


def build_project_rows(records: Iterable[Record]) -> list[Record]:
    """Return the rows of DEMI's `projects` container, which its seed builds from Track and Eagle.

    Most match a Track project, some are Eagle's alone, and a few are private and Track's alone.
    The last two carry the ids of the first two notifications, which is the id collision.
    """
    kinds = ("Project", "ProjectNotification")
    public = [r for r in records if r["_schemaName"] in kinds and is_public(r)]
    projects = [flatten_project(r) for r in public if r["_schemaName"] == "Project"]
    colliding_notifications = [r for r in public if r["_schemaName"] == "ProjectNotification"][:2]
    rows = [
        _build_project_row(
            None if number % 8 == 7 else number + 1, eagle.get("name", ""), eagle["_id"], eagle
        )
        for number, eagle in enumerate(projects)
    ]
    for number in range(max(2, len(projects) // 14)):
        rows.append(_build_project_row(len(rows) + 1, f"Early Proposal {number + 1}", None, None))
    for notification in colliding_notifications:
        rows.append(
            _build_project_row(len(rows) + 1, notification["name"], notification["_id"], None)
        )
    return rows


def _build_project_row(
    track_id: int | None, name: str, guid: str | None, eagle: Record | None
) -> Record:
    read = list(eagle.get("read") or ["staff"]) if eagle else ["staff"]
    track = {"id": track_id, "name": name, "epic_guid": guid, "is_active": True}
    return {
        "id": str(track_id) if track_id else f"eagle-{guid}",
        "eagleId": guid,
        "trackProjectId": track_id,
        "sourceSystem": "track" if track_id else "eagle",
        "name": name,
        "description": eagle.get("description", "") if eagle else "",
        "read": read,
        "isPublished": "public" in read,
        "sources": {"track": track if track_id else None, "eagle": eagle},
    }


def _generate_documents(
    factory: RecordFactory,
    corpus_size: CorpusSize,
    projects: list[Record],
    notifications: list[Record],
) -> Iterator[Record]:
    per_notification = min(
        NOTIFICATION_DOCUMENTS, corpus_size.documents // (2 * len(notifications))
    )
    remaining_count = corpus_size.documents - per_notification * len(notifications)
    sizes = [per_notification] * len(notifications) + _split_by_power_law(
        remaining_count, len(projects), corpus_size.largest_partition
    )
    for parent, size in zip(notifications + projects, sizes, strict=True):
        yield from (factory.create_document(parent, number) for number in range(size))


def _generate_periods(
    factory: RecordFactory,
    corpus_size: CorpusSize,
    projects: list[Record],
    notifications: list[Record],
) -> Iterator[Record]:
    parents = notifications[: min(len(notifications) // 2 + 1, corpus_size.periods)]
    parents += factory.random.choices(projects, k=corpus_size.periods - len(parents))
    return map(factory.create_period, parents)


def _generate_comments(
    factory: RecordFactory, corpus_size: CorpusSize, periods: list[Record]
) -> Iterator[Record]:
    empty_count = len(periods) // 4
    other_count = len(periods) - empty_count - 1
    first_count = (
        min(COLLISION_COMMENTS, corpus_size.comments) if other_count else corpus_size.comments
    )
    sizes = (
        _split_by_power_law(
            corpus_size.comments - first_count, other_count, corpus_size.largest_period
        )
        + [0] * empty_count
    )
    factory.random.shuffle(sizes)
    for period, size in zip(periods, [first_count, *sizes], strict=True):
        yield from (factory.create_comment(period, number) for number in range(size))


def _attach_update_images(
    factory: RecordFactory, image_count: int, updates: list[Record]
) -> list[Record]:
    """Return new images, which the Updates now name: each has a featured one and then a second."""
    candidates = [update for update in updates if update["project"] and "status" in update]
    images = []
    for number in range(image_count):
        update = candidates[number // 2 % len(candidates)]
        images.append(factory.create_update_image(update, number))
        reference = {"document": images[-1]["_id"], "alt": f"Site photograph {number + 1}"}
        if "featuredImage" in update:
            update.setdefault("images", []).append(reference)
        else:
            update["featuredImage"] = reference
    return images


def _generate_unpublished(
    factory: RecordFactory, corpus_size: CorpusSize, projects: list[Record], periods: list[Record]
) -> list[Record]:
    def get_extra_numbers(published: int) -> range:
        return range(published, published + 1 + published // 50)

    choose = factory.random.choice
    records = [
        *(factory.create_project() for _ in get_extra_numbers(corpus_size.projects)),
        *(factory.create_notification() for _ in get_extra_numbers(corpus_size.notifications)),
        *(
            factory.create_document(choose(projects), number)
            for number in get_extra_numbers(corpus_size.documents)
        ),
        *(
            factory.create_period(choose(projects)) | {"isPublished": False}
            for _ in get_extra_numbers(corpus_size.periods)
        ),
        *(
            factory.create_comment(choose(periods), n) | {"eaoStatus": "Pending"}
            for n in get_extra_numbers(corpus_size.comments)
        ),
        *(
            factory.create_update(choose(projects), legacy=True) | {"active": False}
            for _ in get_extra_numbers(corpus_size.updates)
        ),
        *map(factory.create_organization, get_extra_numbers(corpus_size.organizations)),
        *map(factory.create_list_item, get_extra_numbers(corpus_size.list_items)),
    ]
    return [record | {"read": ["staff", "sysadmin"]} for record in records]


def _split_by_power_law(total: int, part_count: int, largest: int) -> list[int]:
    """Split `total` along a power law that starts at `largest`, as nearly as the total allows."""
    if part_count < 2:
        return [total] * part_count
    minimum = 1 if total >= part_count else 0
    remaining = total - minimum * part_count
    largest_size = min(max(largest - minimum, -(-remaining // part_count)), remaining)

    def compute_tail(steepness: int) -> list[int]:
        return [int(largest_size / rank ** (steepness / 1000)) for rank in range(2, part_count + 1)]

    # The flattest tail that fits. The rounding remainder is distributed evenly.
    sizes = compute_tail(
        bisect.bisect(
            range(30_000), False, key=lambda s: sum(compute_tail(s)) <= remaining - largest_size
        )
    )
    increment, extra = divmod(remaining - largest_size - sum(sizes), len(sizes))
    sizes = [size + increment + (rank < extra) for rank, size in enumerate(reversed(sizes))]
    return [size + minimum for size in (largest_size, *reversed(sizes))]
