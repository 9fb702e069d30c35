"""Concurrent calls with a bounded result buffer."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from more_itertools import take


def map_ordered[T, R](call: Callable[[T], R], items: Iterable[T], *, workers: int) -> Iterator[R]:
    """Like `map`, on `workers` threads, and at most `2 * workers` items ahead of the consumer.

    Closing the iterator cancels the pending calls and does not wait for the running ones.
    """
    executor = ThreadPoolExecutor(workers)
    try:
        yield from executor.map(call, items, buffersize=2 * workers - 1)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def prefetch_items[T](items: Iterable[T]) -> Iterator[T]:
    """Yield `items`, while another thread produces the next one."""
    iterator = iter(items)
    for next_items in map_ordered(lambda _: take(1, iterator), count(), workers=1):
        if not next_items:
            return
        yield next_items[0]
