"""A clock for tests that count waits."""

from opslib.common.clock import Clock


class FakeClock(Clock):
    """Time passes only in `sleep`, which returns at once. `waits` holds each one's length."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def monotonic(self):
        return sum(self.waits)

    def sleep(self, seconds):
        self.raise_if_cancelled()
        self.waits.append(seconds)
