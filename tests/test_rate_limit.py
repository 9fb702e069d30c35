import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import httpx
import pytest
from flask import Flask
from hypothesis import given
from hypothesis import strategies as st

from opslib.common.clock import Clock
from opslib.common.rate_limit import HttpRateLimiter, compute_retry_delay
from opslib.errors import ThrottledError
from tests.support.clock import FakeClock
from tests.support.rate_limit import FixedWindowLimiter

NOW = datetime(2026, 1, 1, tzinfo=UTC)
REQUEST = httpx.Request("GET", "http://user:password@server.invalid/path?key=value")


def build_response(status=200, headers=None):
    return httpx.Response(status, headers=headers, request=REQUEST)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7", "RateLimit-Reset": "9", "RateLimit-Policy": "200;w=30"}, 7),
        ({"Retry-After": "Thu, 01 Jan 2026 00:00:42 GMT"}, 42),
        ({"Retry-After": "soon", "RateLimit-Reset": "9", "RateLimit-Policy": "200;w=30"}, 9),
        ({"RateLimit": "limit=200, remaining=0, reset=11", "RateLimit-Policy": "200;w=30"}, 11),
        ({"RateLimit-Policy": "200;w=30"}, 30),
        ({"RateLimit-Reset": "0", "RateLimit-Policy": "200;w=30"}, 1),
        ({"Retry-After": "-5"}, 1),
        ({"Retry-After": "3600"}, 120),
    ],
)
def test_compute_retry_delay_uses_most_exact_hint(headers, seconds):
    assert compute_retry_delay(httpx.Headers(headers), retry_count=0, now=NOW) == seconds


@given(st.text(st.characters(min_codepoint=32, max_codepoint=126)) | st.floats().map(str))
def test_compute_retry_delay_arbitrary_header_stays_within_bounds(value):
    for name in ("Retry-After", "RateLimit-Reset", "RateLimit", "RateLimit-Policy"):
        assert 1 <= compute_retry_delay(httpx.Headers({name: value}), retry_count=0, now=NOW) <= 120


def test_send_without_hint_backs_off_and_raises_after_five_waits():
    clock = FakeClock()
    limiter = HttpRateLimiter("test", clock)
    with pytest.raises(
        ThrottledError, match=r"^GET http://server\.invalid/path still returns HTTP 429"
    ):
        limiter.send(lambda: build_response(429))
    assert clock.waits == [5, 15, 60, 60, 60]
    assert (limiter.requests, limiter.waited) == (6, 200)


def get_send_times(latencies, *, interval):
    clock, times = FakeClock(), []
    limiter = HttpRateLimiter("test", clock, interval=interval)
    clock.sleep(100)

    def call(seconds):
        times.append(clock.monotonic())
        clock.sleep(seconds)
        return build_response()

    for seconds in latencies:
        limiter.send(lambda seconds=seconds: call(seconds))
    return times


def test_send_interval_excludes_response_latency():
    assert get_send_times([3] * 5, interval=10) == [100, 109, 119, 129, 139]


@given(st.lists(st.integers(0, 100), min_size=2, max_size=30))
def test_send_after_unused_slots_does_not_burst(latencies):
    times = get_send_times(latencies, interval=10)
    for first, start in enumerate(times):
        assert all(end - start >= 10 * gaps - 1 for gaps, end in enumerate(times[first:]))


def test_send_retry_takes_a_slot():
    clock, responses = (
        FakeClock(),
        iter([build_response(429, {"Retry-After": "1"}), build_response()]),
    )
    HttpRateLimiter("test", clock, interval=10).send(lambda: next(responses))
    assert clock.monotonic() == 10


def test_send_with_advertised_window_waits_for_reset():
    clock, app = FakeClock(), Flask(__name__)
    app.get("/")(lambda: "ok")
    (server_limiter := FixedWindowLimiter(5, 60, clock)).attach(app)
    limiter = HttpRateLimiter("test", clock)
    with httpx.Client(transport=httpx.WSGITransport(app), base_url="http://app.invalid") as client:
        for _ in range(12):
            limiter.send(lambda: client.get("/"))
    assert (server_limiter.requests, server_limiter.throttled) == (12, 0)
    assert clock.monotonic() == pytest.approx(120)


class SpyClock(Clock):
    def __init__(self):
        super().__init__()
        self.sleeping = threading.Event()

    def sleep(self, seconds):
        self.sleeping.set()
        super().sleep(seconds)


def test_send_after_429_pauses_all_threads_until_clock_stops():
    clock = SpyClock()
    limiter = HttpRateLimiter("test", clock)
    with ThreadPoolExecutor(4) as pool:
        sends = [pool.submit(limiter.send, lambda: build_response(429, {"Retry-After": "120"}))]
        assert clock.sleeping.wait(30)
        sends += [pool.submit(limiter.send, build_response) for _ in range(3)]
        threading.Event().wait(0.05)
        clock.stop()
    assert [type(send.exception()) for send in sends] == [KeyboardInterrupt] * 4
    assert limiter.requests == 1
