"""A corpus that has every kind, and is small enough to build hundreds of times."""

from opslib.sandbox.corpus import CorpusSize

TINY = CorpusSize(
    projects=3,
    notifications=2,
    documents=8,
    periods=4,
    comments=9,
    updates=4,
    organizations=2,
    list_items=6,
    largest_partition=2,
    largest_period=3,
)


def create_small_environment(create_environment, store="sqlite", **options):
    """Return a seeded environment, with the published comments spread over three periods."""
    environment = create_environment(store, shape=TINY, **options)
    periods = environment.list_published("CommentPeriod")
    for index, comment in enumerate(environment.list_published("Comment")):
        comment["period"] = periods[index % 3]["_id"]
    return environment.seed_mirror()
