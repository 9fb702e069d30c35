"""Time, as one object that a caller can replace, speed up or stop."""

import copy
import threading
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Protocol, Self


class Clock:
    """The wall clock. `speed` makes it run faster, to rehearse minutes of waiting in seconds."""

    def __init__(self, *, speed: float = 1.0) -> None:
        self._speed = speed
        self._origin = time.monotonic()
        self._stopped = threading.Event()
        self._stop_when: Callable[[], bool] = bool

    def create_child(self, *, stop_when: Callable[[], bool]) -> Self:
        """Return a clock with the same time that is cancelled separately: one for each run."""
        child = copy.copy(self)
        child._stopped, child._stop_when = threading.Event(), stop_when
        return child

    def monotonic(self) -> float:
        """Seconds since this clock was created."""
        return (time.monotonic() - self._origin) * self._speed

    def now(self) -> datetime:
        extra_seconds = (time.monotonic() - self._origin) * (self._speed - 1)
        return datetime.fromtimestamp(time.time() + extra_seconds, UTC)

    def measure_offset(self, headers: Mapping[str, str]) -> float | None:
        """Return a server's time minus this clock's, in seconds, from a response just received.

        `Date` is truncated to a second, so the result is a lower bound. Returns None if the
        `Date` or `Age` header is unusable.
        """
        try:
            sent_at = parsedate_to_datetime(headers.get("date", ""))
            offset = sent_at.replace(tzinfo=sent_at.tzinfo or UTC) - self.now()
            return offset.total_seconds() + int(headers.get("age", "0"))
        except ValueError, OverflowError:
            return None

    def sleep(self, seconds: float) -> None:
        """Wait, or raise KeyboardInterrupt as soon as the clock is stopped."""
        if self._stopped.wait(max(seconds, 0) / self._speed):
            raise KeyboardInterrupt

    def raise_if_cancelled(self) -> None:
        """Raise KeyboardInterrupt if the clock is stopped. Worker threads get no signals."""
        if self._stopped.is_set() or self._stop_when():
            raise KeyboardInterrupt

    def stop(self) -> None:
        """End every wait, in every thread, now and from here on."""
        self._stopped.set()


class Server(Protocol):
    def get_clock_offset(self) -> float:
        """Return the server's time minus the host's, in seconds."""


class ServerClock:
    """The time by the earliest of the servers' clocks. The host's may be wrong.

    Every decision that depends on the time, such as whether an Update is public, uses it.
    """

    def __init__(self, host_clock: Clock, *servers: Server) -> None:
        self.host_clock = host_clock
        self._servers = servers

    def now(self) -> datetime:
        return self.convert_host_time(self.host_clock.now())

    def convert_host_time(self, host_time: datetime) -> datetime:
        offset_seconds = min(server.get_clock_offset() for server in self._servers)
        return host_time + timedelta(seconds=offset_seconds)
