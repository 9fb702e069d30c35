"""eagle-api's response may be 120 s older than its request, and so older than a push."""

import re
from datetime import timedelta

import pytest
from werkzeug.http import http_date

from opslib import Repair
from tests.support.clock import FakeClock
from tests.support.environment import PRIVATE
from tests.support.small_corpus import create_small_environment


class SimulatedClock(FakeClock):
    """A wait advances the wall clock too."""

    def now(self):
        return super().now() + timedelta(seconds=self.monotonic())


@pytest.fixture
def environment(create_environment):
    return create_small_environment(create_environment)


def push_behind_cache(environment, *, seconds_ago, **fields):
    """Push an edit of a comment, while Eagle still serves it unedited. Return its id."""
    comment_id = environment.list_published("Comment")[0]["_id"]
    cached_record = environment.eagle.get_record(comment_id)
    environment.push_record(comment_id, seconds_ago=seconds_ago, **fields)
    environment.eagle.put_record(cached_record)
    return comment_id


@pytest.mark.parametrize(("seconds_ago", "is_public"), [(75, False), (100, False), (125, True)])
def test_repair_comment_hidden_by_push_is_widened_only_after_120_seconds(
    environment, seconds_ago, is_public
):
    comment_id = push_behind_cache(environment, seconds_ago=seconds_ago, read=PRIVATE)

    Repair.run(live=True)

    assert environment.get_row("comments", comment_id)["isPublished"] is is_public


def test_repair_comment_redacted_75_seconds_ago_keeps_redaction(environment):
    comment_id = push_behind_cache(environment, seconds_ago=75, comment="Redacted.")

    Repair.run(live=True)

    assert environment.get_row("comments", comment_id)["comment"] == "Redacted."


def test_repair_comment_published_75_seconds_ago_is_not_hidden(environment):
    comment_id = push_behind_cache(environment, seconds_ago=75)
    environment.eagle.update_record(comment_id, read=PRIVATE)

    Repair.run(live=True, hide_unpublished=True)

    assert environment.get_row("comments", comment_id)["isPublished"] is True


def test_repair_recently_pushed_row_names_120_seconds(environment):
    comment_id = push_behind_cache(environment, seconds_ago=5, read=PRIVATE)

    run = Repair.run(live=True)

    [action] = set(run.findings.loc[run.findings["id"] == comment_id, "action"])
    assert re.search(r"\b120\b", action)
    assert re.search(r"\b120\b", " ".join(step.what for step in run.result.next_steps))


@pytest.mark.parametrize("slow_response_number", [1, 2, 3])
def test_repair_slow_response_measures_push_age_from_request(
    create_environment, slow_response_number
):
    """The push is 30 s old at the request and 130 s old at the response, when the cache expires."""
    clock, response_count = SimulatedClock(), 0

    def delay_response(response):
        nonlocal response_count
        if comment_id in response.get_data(as_text=True):
            response_count += 1
            if response_count == slow_response_number:
                clock.waits.append(100)
                environment.eagle.update_record(comment_id, read=PRIVATE)
        response.headers["Date"] = http_date(clock.now())
        return response

    environment = create_small_environment(
        create_environment, prepare=lambda app: app.after_request(delay_response)
    )
    comment_id = push_behind_cache(environment, seconds_ago=30, read=PRIVATE)

    Repair.run(live=True, clock=clock)

    assert response_count > 0
    assert environment.get_row("comments", comment_id)["isPublished"] is False
