"""Keeps Cosmos requests within a request-unit budget, because DEMI's API shares the account."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from heapq import heappop, heappush

from opslib.common.clock import Clock

_POLL_SECONDS = 0.01


class RequestUnitLimiter:
    """A sliding window: the charges of any one second stay within `units_per_second`.

    A request counts with its estimate while it is in flight, and then with its actual charge for
    one second. One that exceeds the whole budget runs alone, and counts for proportionally longer.
    """

    def __init__(self, units_per_second: float, clock: Clock) -> None:
        self.units_per_second = units_per_second
        self._clock = clock
        self._lock = threading.Lock()
        self._queue_lock = threading.Lock()
        self._charges: list[tuple[float, float]] = []
        """A heap of (expiry time, units)."""
        self._used_units = 0.0
        self._in_flight = 0

    def record_charge(self, units: float) -> None:
        with self._lock:
            expires_at = self._clock.monotonic() + max(1, units / self.units_per_second)
            heappush(self._charges, (expires_at, units))
            self._used_units += units

    @contextmanager
    def reserve_units(self, estimate: float) -> Iterator[None]:
        """Wait until the window has capacity for `estimate`, and reserve it during the block."""
        self._clock.raise_if_cancelled()
        # Threads queue here, so that small requests cannot starve a large one.
        with self._queue_lock:
            while not self._try_reserve(estimate):
                self._clock.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            with self._lock:
                self._used_units -= estimate
                self._in_flight -= 1

    def _try_reserve(self, estimate: float) -> bool:
        with self._lock:
            now = self._clock.monotonic()
            while self._charges and self._charges[0][0] <= now:
                self._used_units -= heappop(self._charges)[1]
            is_idle = not self._charges and not self._in_flight
            if not is_idle and self._used_units + estimate > self.units_per_second:
                return False
            self._used_units += estimate
            self._in_flight += 1
            return True
