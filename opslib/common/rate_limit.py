"""Keeps an HTTP client inside a server's rate limit. All of a client's threads share one."""

import logging
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import httpx

from opslib.common.clock import Clock
from opslib.errors import ThrottledError

log = logging.getLogger(__name__)

MAX_WAITS = 5
MIN_WAIT_SECONDS, MAX_WAIT_SECONDS = 1.0, 120.0
_BACKOFF_SECONDS = (5.0, 15.0, 60.0)
_POLL_SECONDS = 0.02


def _parse_number(pattern: str, text: str) -> float | None:
    match = re.search(pattern + r"(-?\d+(?:\.\d+)?)\s*(?:$|[,;])", text.strip())
    return float(match[1]) if match else None


def _parse_limit_field(headers: httpx.Headers, name: str) -> float | None:
    """A field of the limit, sent as `RateLimit-Name: N` or inside `RateLimit: name=N`."""
    value = _parse_number("^", headers.get(f"ratelimit-{name}", ""))
    return (
        value if value is not None else _parse_number(rf"\b{name}=", headers.get("ratelimit", ""))
    )


def _parse_retry_after(headers: httpx.Headers, now: datetime) -> float | None:
    value = headers.get("retry-after", "")
    try:
        retry_at = parsedate_to_datetime(value)
    except ValueError, OverflowError:
        return _parse_number("^", value)
    return (retry_at.replace(tzinfo=retry_at.tzinfo or UTC) - now).total_seconds()


def compute_retry_delay(headers: httpx.Headers, *, retry_count: int, now: datetime) -> float:
    """Seconds to wait: the most exact hint in `headers`, clamped to between 1 and 120."""
    hints = (
        _parse_retry_after(headers, now),
        _parse_limit_field(headers, "reset"),
        _parse_number(r"\bw=", headers.get("ratelimit-policy", "")),
        _BACKOFF_SECONDS[min(retry_count, len(_BACKOFF_SECONDS) - 1)],
    )
    seconds = next(hint for hint in hints if hint is not None)
    return min(max(seconds, MIN_WAIT_SECONDS), MAX_WAIT_SECONDS)


@dataclass
class _RateWindow:
    remaining: float
    expires_at: float


class HttpRateLimiter:
    """Uses up the advertised window, then waits for the next. A 429 pauses every thread.

    `interval` is the least time between two sends, in seconds, for a server that advertises
    nothing. `requests`, `throttled` (429s) and `waited` (seconds paused) are its counters.
    """

    def __init__(self, name: str, clock: Clock, *, interval: float = 0.0) -> None:
        self._name = name
        self._clock = clock
        self._interval = interval
        self._lock = threading.Lock()
        self._queue_lock = threading.Lock()
        self._window: _RateWindow | None = None
        self._paused_until = 0.0
        self._next_slot = 0.0
        self._in_flight = 0
        self.requests = 0
        self.throttled = 0
        self.waited = 0.0

    def send(self, call: Callable[[], httpx.Response]) -> httpx.Response:
        """Take a slot and `call`, again after each 429. Returns the first other response."""
        waits = 0
        while (response := self._send_once(call)).status_code == httpx.codes.TOO_MANY_REQUESTS:
            url = response.request.url.copy_with(query=None, userinfo=b"")
            if waits == MAX_WAITS:
                raise ThrottledError(
                    f"{response.request.method} {url} still returns HTTP 429 after "
                    f"{MAX_WAITS} waits. Another client may be using the rate limit. Retry later."
                )
            seconds = compute_retry_delay(
                response.headers, retry_count=waits, now=self._clock.now()
            )
            waits += 1
            log.warning(
                "[%s] 429 from %s: waiting %.0fs (%d/%d)",
                self._name,
                url,
                seconds,
                waits,
                MAX_WAITS,
            )
            with self._lock:
                self.throttled += 1
                self._pause_until(self._clock.monotonic() + seconds)
        return response

    def _send_once(self, call: Callable[[], httpx.Response]) -> httpx.Response:
        # Threads queue here. If all raced for each slot, one could lose every time.
        with self._queue_lock:
            while (delay := self._take_slot()) > 0:
                self._clock.sleep(delay)
        sent_at = self._clock.monotonic()
        try:
            response = call()
            self._update_window(response.headers, sent_at)
            return response
        finally:
            with self._lock:
                self._in_flight -= 1

    def _take_slot(self) -> float:
        """Take a slot and return 0, or return how long to wait before trying again."""
        self._clock.raise_if_cancelled()
        with self._lock:
            now = self._clock.monotonic()
            if (delay := max(self._paused_until, self._next_slot) - now) > 0:
                return delay
            window = self._window
            if window and now < window.expires_at and window.remaining <= self._in_flight:
                if not self._in_flight:
                    log.info(
                        "[%s] rate limit reached: waiting %.0fs",
                        self._name,
                        window.expires_at - now,
                    )
                    self._pause_until(window.expires_at)
                return _POLL_SECONDS
            # A thread that wakes a little late keeps its slot, or each slot would add its delay.
            self._next_slot = max(self._next_slot, now - self._interval / 10) + self._interval
            self._in_flight += 1
            self.requests += 1
            return 0.0

    def _pause_until(self, resume_at: float) -> None:
        start = max(self._paused_until, self._clock.monotonic())
        self.waited += max(resume_at - start, 0)
        self._paused_until = max(self._paused_until, resume_at)

    def _update_window(self, headers: httpx.Headers, sent_at: float) -> None:
        remaining, reset = (
            _parse_limit_field(headers, "remaining"),
            _parse_limit_field(headers, "reset"),
        )
        if remaining is None or reset is None:
            return
        reset = min(reset, MAX_WAIT_SECONDS)
        with self._lock:
            # `reset` is rounded up and was true at some time between the send and now.
            earliest, latest = sent_at + reset - 1, self._clock.monotonic() + reset
            window = self._window
            if window is None or earliest > window.expires_at:
                self._window = _RateWindow(remaining, latest)
            else:
                self._window = _RateWindow(
                    min(window.remaining, remaining), min(window.expires_at, latest)
                )
