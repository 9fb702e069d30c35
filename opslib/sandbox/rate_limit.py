"""A fixed-window rate limit, as eagle-api and the push gateway both enforce."""

import math
import threading

from flask import Flask, Response, g, jsonify

from opslib.common.clock import Clock


class FixedWindowLimiter:
    """Allows `limit` requests in `window` seconds. A window opens with its first request.

    Times, in the headers too, are seconds of `clock`, so a client on a sped-up clock of the same
    speed waits just long enough.
    """

    def __init__(self, limit: int = 200, window: int = 60, clock: Clock | None = None) -> None:
        self.limit = limit
        self.window = window
        self._clock = clock or Clock()
        self._lock = threading.Lock()
        self._window_end = -math.inf
        self._window_request_count = 0

    def attach(self, app: Flask, *, advertise: bool = True) -> None:
        """Limit every route of `app`. Without `advertise`, only a 429 has a rate header."""
        app.before_request(self._check_limit)
        if advertise:
            app.after_request(self._add_headers)

    def _count_request(self) -> tuple[int, int]:
        """Count one request. Return the remaining quota (negative if over) and the reset delay."""
        with self._lock:
            now = self._clock.monotonic()
            if now >= self._window_end:
                self._window_end, self._window_request_count = now + self.window, 0
            self._window_request_count += 1
            return self.limit - self._window_request_count, min(
                self.window, math.ceil(self._window_end - now)
            )

    def _check_limit(self) -> Response | None:
        g.remaining, g.reset = self._count_request()
        if g.remaining >= 0:
            return None
        response = jsonify(error="Too many requests. Please try again later.")
        response.status_code = 429
        response.headers["Retry-After"] = str(g.reset)
        return response

    def _add_headers(self, response: Response) -> Response:
        remaining = max(g.remaining, 0)
        response.headers["RateLimit-Policy"] = f"{self.limit};w={self.window}"
        response.headers["RateLimit"] = (
            f"limit={self.limit}, remaining={remaining}, reset={g.reset}"
        )
        return response
