from pathlib import Path

import pytest

from opslib.common.redaction import redact_secrets
from opslib.errors import UsageError
from opslib.settings import (
    EagleSettings,
    MirrorSettings,
    MongoSettings,
    PushSettings,
    RunSettings,
    get_source_settings_type,
    require_settings,
)

EAGLE, COSMOS = "https://eagle.example/api/public", "https://demi.example"


@pytest.fixture
def set_variables(monkeypatch):
    def set_all(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_all


@pytest.mark.parametrize("blank", [None, "", " \r", '""'])
def test_require_settings_names_every_missing_variable(set_variables, blank):
    names = ["EAGLE_API_BASE", "COSMOS_ENDPOINT", "DEMI_API_BASE", "DEMI_APIM_KEY"]
    set_variables(**({} if blank is None else dict.fromkeys(names, blank)))
    with pytest.raises(UsageError) as caught:
        require_settings(EagleSettings, MirrorSettings, PushSettings)
    assert all(f"{name} is not set. Set it to " in str(caught.value) for name in names)


@pytest.mark.parametrize(
    "value",
    [
        f"{EAGLE}/",
        f" {EAGLE}\r\n",
        f'"{EAGLE}"',
        f"'{EAGLE}'",
        "HTTPS://Eagle.Example:443/api/public",
    ],
)
def test_identity_is_equal_for_equivalent_urls(set_variables, value):
    set_variables(EAGLE_API_BASE=value)
    assert EagleSettings.load().identity == EAGLE


def test_mirror_settings_accept_values_copied_from_azure_portal(set_variables):
    set_variables(
        COSMOS_ENDPOINT=f"{COSMOS}:443/", COSMOS_KEY='"a2V5MQ=="\r', COSMOS_NOSQL_DATABASE=" "
    )
    set_variables(COSMOS_DATABASE="another", OPSLIB_RU_PER_SECOND="500\r")
    settings = MirrorSettings.load()
    assert (settings.identity, settings.opslib_ru_per_second) == (f"{COSMOS}/demi", 500)
    assert settings.cosmos_key.get_secret_value() == "a2V5MQ=="
    assert "a2V5MQ" not in repr(settings) + redact_secrets("the key a2V5MQ==")


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("EAGLE_API_BASE", "https://eagle.example/api", "end in /api/public"),
        ("EAGLE_API_BASE", "eagle.example/api/public", "https:// URL"),
        ("EAGLE_API_BASE", f"{EAGLE}?token=hunter2", "no query"),
        ("EAGLE_API_BASE", "https://me:hunter2/x@eagle.example/api/public", "https:// URL"),
        ("EAGLE_API_BASE", "https://eagle.example:99999/api/public", "https:// URL"),
        ("SEED_FETCH_TIMEOUT_MS", "2m", "valid integer"),
        ("COSMOS_ENDPOINT", "http://demi.example", "use https://"),
        ("COSMOS_ENDPOINT", f"AccountEndpoint={COSMOS}/;AccountKey=hunter2", "https:// URL"),
        ("COSMOS_ENDPOINT", f"{COSMOS}:443/;AccountKey=hunter2", "URL alone"),
        ("OPSLIB_RU_PER_SECOND", "0", "greater than 0"),
        ("OPSLIB_RU_PER_SECOND", "inf", "finite"),
    ],
)
def test_invalid_value_is_named_but_not_quoted(set_variables, name, value, cause):
    set_variables(**{"EAGLE_API_BASE": EAGLE, "COSMOS_ENDPOINT": COSMOS, name: value})
    with pytest.raises(UsageError, match=f"^{name} is invalid: .*{cause}") as caught:
        require_settings(EagleSettings, MirrorSettings)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "[::1]"])
def test_mirror_settings_accept_http_on_loopback(set_variables, host):
    set_variables(COSMOS_ENDPOINT=f"http://{host}:8081/")
    assert MirrorSettings.load().cosmos_endpoint == f"http://{host}:8081"


@pytest.mark.parametrize("value", ["my mirror.db", "~/my mirror.db", "{home}/a/../my mirror.db"])
def test_sqlite_path_is_equal_for_equivalent_paths(set_variables, tmp_path, value):
    set_variables(HOME=str(tmp_path), COSMOS_ENDPOINT="sqlite:///" + value.format(home=tmp_path))
    assert MirrorSettings.load().sqlite_path == tmp_path.resolve() / "my mirror.db"


@pytest.mark.parametrize(("value", "path"), [("", "runs"), ("~/runs\r", "/home/ops/runs")])
def test_runs_directory_has_default_and_expands_home(set_variables, value, path):
    set_variables(HOME="/home/ops", OPSLIB_RUNS=value)
    assert RunSettings.load().opslib_runs == Path(path)


def test_redact_secrets_removes_every_encoding(set_variables):
    set_variables(
        DEMI_APIM_KEY="gateway/key+1", EAGLE_API_BASE="https://me:p%40ssword@e.example/api/public"
    )
    text = "gateway/key+1 gateway%2Fkey%2B1 p@ssword p%40ssword mongodb://u:other@db/epic"
    assert redact_secrets(text) == "*** *** *** *** mongodb://db/epic"
    assert EagleSettings.load().identity == "https://e.example/api/public"


@pytest.mark.parametrize(
    ("value", "expected"),
    [("", EagleSettings), ("api", EagleSettings), (' "MongoDB"\r', MongoSettings)],
)
def test_source_variable_selects_settings_type(set_variables, value, expected):
    set_variables(OPSLIB_SOURCE=value)
    assert get_source_settings_type() is expected


def test_unknown_source_raises_with_choices(set_variables):
    set_variables(OPSLIB_SOURCE="mongo")
    with pytest.raises(UsageError, match=r"OPSLIB_SOURCE is invalid: .*'api' or 'mongodb'"):
        get_source_settings_type()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"mongodb_service_host": "db.example"}, True),
        ({"mongodb_uri": "mongodb://user:secret@localhost:5555/epic?authSource=admin"}, True),
        ({"mongodb_uri": "mongodb://127.0.0.1/epic?replicaSet=rs0"}, False),
        ({"mongodb_uri": "mongodb://127.0.0.1/epic?directconnection=false"}, False),
        ({"mongodb_uri": "mongodb://localhost:1,localhost:2/epic"}, False),
        ({"mongodb_uri": "mongodb://db.example/epic"}, False),
        ({"mongodb_uri": "mongodb+srv://db.example/epic"}, False),
    ],
)
def test_mongo_settings_connect_directly_to_host_or_port_forward(values, expected):
    assert MongoSettings(**values).is_direct_connection is expected


def test_path_under_unknown_home_raises_with_variable_name(set_variables):
    set_variables(OPSLIB_RUNS="~no-such-user/x", COSMOS_ENDPOINT="sqlite:///~no-such-user/x")
    with pytest.raises(
        UsageError, match=r"OPSLIB_RUNS is invalid: ~no-.*\nCOSMOS_ENDPOINT is invalid"
    ):
        require_settings(RunSettings, MirrorSettings)
