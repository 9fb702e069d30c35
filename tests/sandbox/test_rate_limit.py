import httpx
import pytest
from flask import Flask

from opslib.common.clock import Clock
from opslib.sandbox.wsgi_server import serve_app
from tests.support.rate_limit import FixedWindowLimiter


class FakeClock(Clock):
    seconds = 0.0

    def monotonic(self):
        return self.seconds


def create_limited_app(limiter, **options):
    app = Flask(__name__)
    app.add_url_rule("/", "home", lambda: "ok")
    limiter.attach(app, **options)
    return app


def test_limiter_response_has_remaining_quota():
    clock = FakeClock()
    client = create_limited_app(FixedWindowLimiter(3, 60, clock)).test_client()
    client.get("/")
    clock.seconds = 20.5
    headers = client.get("/").headers
    assert headers["RateLimit-Policy"] == "3;w=60"
    assert headers["RateLimit"] == "limit=3, remaining=1, reset=40"
    assert "RateLimit-Reset" not in headers


def test_limiter_exhausted_window_returns_429_until_reset():
    clock = FakeClock()
    limiter = FixedWindowLimiter(2, 60, clock)
    client = create_limited_app(limiter).test_client()
    assert [client.get("/").status_code for _ in range(3)] == [200, 200, 429]
    clock.seconds = 59
    assert client.get("/").headers["Retry-After"] == "1"
    clock.seconds = 60
    assert client.get("/").status_code == 200
    assert (limiter.requests, limiter.throttled) == (5, 2)


def test_limiter_not_advertised_sends_only_retry_after():
    client = create_limited_app(
        FixedWindowLimiter(1, 60, FakeClock()), advertise=False
    ).test_client()
    assert "RateLimit" not in client.get("/").headers
    assert client.get("/").headers["Retry-After"] == "60"


def test_serve_app_keeps_connection_and_stops_on_exit():
    with httpx.Client() as client:
        with serve_app(create_limited_app(FixedWindowLimiter())) as url:
            streams = [client.get(url).extensions["network_stream"] for _ in range(2)]
        assert streams[0] is streams[1]
        with pytest.raises(httpx.TransportError):
            client.get(url)
