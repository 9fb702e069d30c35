"""The size of production's Eagle, and functions that derive other corpus sizes from it."""

from dataclasses import asdict, replace

from opslib.sandbox.corpus import CorpusSize

PRODUCTION = CorpusSize(
    projects=390,
    notifications=17,
    documents=61_000,
    periods=1_200,
    comments=50_000,
    updates=2_500,
    organizations=2_000,
    list_items=213,
    largest_partition=2_500,
    largest_period=5_000,
)


def scale_size(corpus_size, factor):
    """Return every count times `factor`, and at least 1 unless it is 0."""
    counts = {name: count for name, count in asdict(corpus_size).items() if count}
    return CorpusSize(**{name: max(1, round(count * factor)) for name, count in counts.items()})


def skew_partitions(corpus_size):
    """Put half the documents in one project, and two fifths of the comments in one period."""
    return replace(
        corpus_size,
        largest_partition=max(1, corpus_size.documents // 2),
        largest_period=max(1, corpus_size.comments * 2 // 5),
    )
