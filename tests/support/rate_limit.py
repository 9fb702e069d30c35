"""The sandbox's rate limiter, with counters."""

import threading

from opslib.sandbox import rate_limit


class FixedWindowLimiter(rate_limit.FixedWindowLimiter):
    """`requests` counts every request, and `throttled` the 429s."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.requests = self.throttled = 0
        self._counter_lock = threading.Lock()

    def _count_request(self):
        remaining, reset_delay = super()._count_request()
        with self._counter_lock:
            self.requests += 1
            self.throttled += remaining < 0
        return remaining, reset_delay
