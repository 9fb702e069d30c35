"""Parameters as people type them, and as papermill then hands them over."""

import re
import time
from contextlib import suppress
from datetime import UTC, date, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opslib.errors import UsageError
from opslib.jobs.next_steps import build_step
from opslib.jobs.parameters import (
    BackfillParameters,
    KindNames,
    PushKindName,
    RecordId,
    RecordIds,
    WriteParameters,
)
from opslib.runs.result import StepPurpose

PROJECT, PERIOD = "58851197aaecd9001b8227cc", "5faf0000000000000000000b"
SITE = "https://projects.example"


class TargetParameters(WriteParameters):
    id: RecordId = "1"
    ids: RecordIds | None = None
    project: RecordId | None = None
    only: KindNames = None
    kind: PushKindName = None
    rate: float = 150


def parse_backfill(**values):
    return BackfillParameters.validate_values(values)


@pytest.mark.parametrize("value", [False, "false", "False", "FALSE", "no", "off", "0", 0])
def test_live_with_false_spelling_is_false(value):
    assert parse_backfill(live=value).live is False


@pytest.mark.parametrize("value", [True, "true", "True", "yes", 1])
def test_live_with_true_spelling_is_true(value):
    assert parse_backfill(live=value).live is True


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        *(("live", value, "boolean") for value in ("", "dry", "flase", None, 2)),
        *(("only", value, "it is empty") for value in ("", " , ", [])),
        ("only", "lists,coment", '"coment" is unknown; choose from lists, '),
        ("only", "documents", '"documents" is unknown'),
        ("since", " ", "it is blank"),
        *(("since", value, "give a date as") for value in ("01/02/2026", "2026-02-30", 2026, True)),
        ("state", "", "it is blank"),
    ],
)
def test_validate_values_with_invalid_value_names_parameter(name, value, cause):
    with pytest.raises(UsageError, match=f"^Invalid {name}: .*{cause}"):
        parse_backfill(**{name: value})


@pytest.mark.parametrize(
    "value",
    [
        "comments,commentPeriods",
        " Comments, commentperiods,\r\n",
        "comments commentPeriods comments",
        ["comments", "commentPeriods"],
        "['comments', 'commentPeriods']",
    ],
)
def test_only_in_any_order_returns_stage_order(value):
    assert parse_backfill(only=value).only == "commentPeriods,comments"


@pytest.fixture
def use_pacific_time():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "PST8")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.usefixtures("use_pacific_time")
@pytest.mark.parametrize(
    ("value", "hour"),
    [
        (" 2026-01-31\r", 0),
        (date(2026, 1, 31), 0),
        ("2026-01-31T08:00:00.000Z", 8),
        ("2026-01-31t08:00z", 8),
        ("2026-01-31T01:00:00-07:00", 8),
        ("2026-01-31 01:00", 9),
        (datetime(2026, 1, 31, 8, tzinfo=UTC), 8),
    ],
)
def test_since_parses_date_as_utc_and_time_as_local(value, hour):
    assert parse_backfill(since=value).since == datetime(2026, 1, 31, hour, tzinfo=UTC)


@pytest.mark.parametrize("value", ["my state.json", "./my state.json\r", "~/my state.json"])
def test_state_path_is_made_absolute(value, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert parse_backfill(state=value).state == tmp_path / "my state.json"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (f" {PROJECT.upper()}\r\n", PROJECT),
        (f'ObjectId("{PROJECT}")', PROJECT),
        (f"eagle-{PROJECT}", PROJECT),
        (f"<{SITE}/p/{PROJECT}/project-details>", PROJECT),
        (f"{SITE}/p/{PROJECT}/cp/{PERIOD}/details;currentPage=1;pageSize=10", PERIOD),
        (f"{SITE}/p/{PROJECT}/documents;milestone={PERIOD}", PROJECT),
        (f"{SITE}/#/p/{PROJECT}/documents?type={PERIOD}", PROJECT),
        (f"{SITE}/search?project={PROJECT}", PROJECT),
        (f"{SITE}/projects/351?type={PERIOD}", "351"),
        *((value, "351") for value in (351, "351", "'351'", "351,", "\ufeff351")),
        (int("1" * 24), "1" * 24),
    ],
)
def test_record_id_is_extracted_from_pasted_text(value, expected):
    assert TargetParameters.validate_values({"id": value}).id == expected


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (float("58851197e123456789012345"), "pass it with -r"),
        (int("001111111111111111111111"), "pass it with -r"),
        *((value, "give an Eagle id") for value in (PROJECT[:-1], PROJECT + "0", SITE, None)),
    ],
)
def test_record_id_with_invalid_value_raises(value, cause):
    with pytest.raises(UsageError, match=cause):
        TargetParameters.validate_values({"id": value})


@pytest.mark.parametrize(
    "arguments",
    [{"values": {"Lvie": 1}}, {"values": {}, "injected": ["Lvie"], "declared": ["live"]}],
)
def test_validate_values_with_misspelt_name_suggests_match(arguments):
    with pytest.raises(UsageError, match=r'Unknown parameter "Lvie".*Did you mean "live"\?'):
        BackfillParameters.validate_values(**arguments)


def test_parameters_round_trip_through_json_unchanged():
    first = parse_backfill(
        live="true", only="comments lists", since="2026-01-31 01:00", state="s.json"
    )
    assert BackfillParameters.validate_values(first.model_dump(mode="json")) == first


@pytest.mark.parametrize(
    "value",
    [
        *(f"{PROJECT}{separator}{PERIOD}" for separator in (",", ", ", " ", ";", "\r\n", "|")),
        [PROJECT, PERIOD.upper(), PROJECT],
        f"['{PROJECT}', '{PERIOD}']",
        f"{SITE}/p/{PROJECT}/documents;type=a,b {SITE}/p/{PROJECT}/cp/{PERIOD}",
        f"{SITE}/p/{PROJECT}?x=1,{SITE}/p/{PROJECT}/cp/{PERIOD}",
        f"{SITE}/p/{PROJECT},{PERIOD}",
    ],
)
def test_two_ids_are_both_kept_or_rejected(value):
    assert TargetParameters.validate_values({"ids": value}).ids == (PROJECT, PERIOD)
    with pytest.raises(UsageError, match="Invalid project: it has 2 ids"):
        TargetParameters.validate_values({"project": value})


@pytest.mark.parametrize("value", ["", ",", [], [""], f"{PROJECT},{PERIOD[:-1]}", f"{PROJECT},x"])
def test_record_ids_with_empty_or_invalid_item_raises(value):
    with pytest.raises(UsageError, match="Invalid ids"):
        TargetParameters.validate_values({"ids": value})


@given(st.text() | st.lists(st.text("0a,/;? ")) | st.integers() | st.floats())
def test_record_ids_with_arbitrary_value_returns_ids_or_usage_error(value):
    with suppress(UsageError):
        record_ids = TargetParameters.validate_values({"ids": value}).ids
        assert record_ids
        assert all(re.fullmatch(r"[0-9a-f]{24}|[0-9]{1,9}", item) for item in record_ids)


def test_validate_values_with_injected_none_raises():
    assert TargetParameters.validate_values({"project": None}).project is None
    with pytest.raises(UsageError, match="Invalid project: it is blank"):
        TargetParameters.validate_values({"project": None}, injected=["project"])


def test_validate_values_accepts_only_declared_injected_names():
    assert TargetParameters.validate_values({}, injected=["ticket"], declared=["ticket"])
    # An older copy of a notebook would drop a filter that its parameters cell lacks.
    with pytest.raises(UsageError, match='Unknown parameter "ids"'):
        TargetParameters.validate_values({"live": True}, injected=["ids"], declared=["live"])


@pytest.mark.parametrize(
    ("kind_name", "push_kind"),
    [
        ("commentPeriods", "commentPeriod"),
        ("notifications", "projectNotification"),
        ("updates", "recentActivity"),
    ],
)
def test_kind_parameters_accept_either_spelling(kind_name, push_kind):
    for value in (kind_name, push_kind):
        parameters = TargetParameters.validate_values({"only": value, "kind": value})
        assert (parameters.only, parameters.kind) == (kind_name, push_kind)
        assert parse_backfill(only=value).only == kind_name


def test_step_command_joins_lists_and_omits_false_values():
    values = {"live": False, "reason": "-x  y", "ids": [PROJECT, 7], "rate": 1234567}

    parameters = TargetParameters.validate_values(values).given_values
    step = build_step(StepPurpose.RESUME, "Run it again.", "repair", **parameters)

    assert step.command == f"opslib repair '--reason=-x y' --ids {PROJECT},7 --rate 1234567"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (123, "123"),
        (" OPS-1\r\nsecond line\0", "OPS-1 second line"),
        ("OPS-1 \ud83c\udf32", "OPS-1 \U0001f332"),
        ("see https://me:hunter2@tickets.example/1", "see https://tickets.example/1"),
    ],
    ids=ascii,
)
def test_reason_is_normalized_to_one_safe_line(value, expected):
    assert TargetParameters.validate_values({"reason": value}).reason == expected
