"""Rows that change between pages. A row that exists during the whole scan must never be missed."""

import bisect
import random
import threading
from contextlib import suppress

import pytest

from opslib.eagle.api.pages import Page, paginate_records
from opslib.errors import LimitError, ReadError


class MutatingPageSource:
    """Sorted ids behind offset paging. `mutations` maps a request's ordinal to what precedes it."""

    def __init__(self, count, cap, mutations):
        self.ids = [f"{n:06}" for n in range(count)]
        self.untouched = set(self.ids)
        self.requests = 0
        self._cap = cap
        self._changes = mutations
        self._lock = threading.Lock()

    def fetch_page(self, number, size):
        size = min(size, self._cap)
        with self._lock:
            for change, fraction in self._changes.get(self.requests, ()):
                change(self, int(fraction * len(self.ids)))
            self.requests += 1
            page = self.ids[number * size : (number + 1) * size]
            return Page([{"_id": record_id} for record_id in page], len(self.ids))

    def remove_id(self, index):
        self.untouched.discard(self.ids.pop(index))

    def insert_id(self, index):
        bisect.insort(self.ids, f"{self.ids[index]}+{self.requests}.{len(self.ids)}")

    def read_ids(self):
        ids = [
            r["_id"]
            for page in paginate_records(self.fetch_page, page_size=1000, description="rows")
            for r in page.records
        ]
        assert len(ids) == len(set(ids))
        return set(ids)


@pytest.mark.parametrize("cap", [1, 7, 100, 200, 500, 1000, 5000])
def test_paginate_unchanged_result_takes_one_pass_at_any_page_cap(cap):
    size = min(cap, 1000)
    for count in (0, 1, size - 1, size, size + 1, 2 * size - 2, 2 * size, 5 * size + 3):
        server = MutatingPageSource(count, cap, {})
        assert server.read_ids() == server.untouched
        assert server.requests <= count // size + 2


def test_paginate_detects_removal_balanced_by_append():
    server = MutatingPageSource(
        2500,
        1000,
        {1: [(MutatingPageSource.remove_id, 0.1), (MutatingPageSource.insert_id, 0.9999)] * 3},
    )
    assert server.read_ids() >= server.untouched


def count_successful_reads(cap, generate_changes):
    """Return how many of 300 seeded scans end without an error."""
    success_count = 0
    for seed in range(300):
        rng = random.Random(seed)
        pages = rng.randint(2, 12)
        mutations = {
            rng.randint(1, 2 * pages): generate_changes(rng) for _ in range(rng.randint(1, 4))
        }
        server = MutatingPageSource(pages * cap - rng.randrange(cap), cap, mutations)
        with suppress(ReadError):
            assert server.read_ids() >= server.untouched, f"seed {seed}"
            success_count += 1
    return success_count


def test_paginate_with_overlap_misses_nothing_under_random_changes():
    def generate_mutations(rng):
        mutations = rng.choices(
            [MutatingPageSource.remove_id, MutatingPageSource.insert_id], k=rng.randint(1, 6)
        )
        return [(mutation, rng.random()) for mutation in mutations]

    assert count_successful_reads(200, generate_mutations) >= 290


@pytest.mark.parametrize("mutation", [MutatingPageSource.remove_id, MutatingPageSource.insert_id])
def test_paginate_small_pages_miss_nothing_when_total_changes(mutation):
    def generate_mutations(rng):
        return [(mutation, rng.random()) for _ in range(rng.randint(1, 3))]

    assert count_successful_reads(100, generate_mutations) >= 290


def test_paginate_constantly_changing_result_raises():
    server = MutatingPageSource(
        2500, 1000, {n: [(MutatingPageSource.remove_id, 0)] * 10 for n in range(1, 99)}
    )
    with pytest.raises(ReadError, match="3 passes could not read them without a gap"):
        server.read_ids()


def test_paginate_total_above_limit_raises_after_one_request():
    page_numbers = []

    def fetch_page(page_number, page_size):
        page_numbers.append(page_number)
        return Page([{"_id": "a"}], 10**12)

    with pytest.raises(LimitError, match="1,000,000,000,000 rows; the limit is 10,000,000"):
        list(paginate_records(fetch_page, page_size=1000, description="rows"))
    assert page_numbers == [0]


@pytest.mark.parametrize("later_records", [[], [{"_id": "a"}]], ids=["empty", "repeated"])
def test_paginate_without_progress_stops_early(later_records):
    page_numbers = []

    def fetch_page(page_number, page_size):
        page_numbers.append(page_number)
        return Page(later_records if page_number else [{"_id": "a"}], 9_000_000)

    with pytest.raises(ReadError, match="the last returned 1"):
        list(paginate_records(fetch_page, page_size=1000, description="rows"))
    assert len(page_numbers) < 60
