"""Tunes the cyclic garbage collector for a step's workload."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

ALLOCATION_THRESHOLD = 30_000
"""Above the number of containers in one page."""


@contextmanager
def reduce_collection_frequency() -> Iterator[None]:
    """Collect less often within the block.

    Parsed JSON has no reference cycles, and reference counting frees it. With the default
    threshold, the collector spends a fifth of a comparison's CPU time traversing it.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(ALLOCATION_THRESHOLD, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
