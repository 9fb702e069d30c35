"""The environment variables that select the systems. No host has a default."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import quote, unquote, urlsplit, urlunsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticKnownError
from pydantic_settings import BaseSettings, SettingsConfigDict

from opslib.errors import UsageError

SQLITE_PREFIX = "sqlite:///"


def _normalize_http_url(value: str) -> str:
    """Return one canonical URL per server, so that stored identities can be compared."""
    try:
        url = urlsplit(value)
        has_address = url.hostname and url.port != 0 and not re.search(r"\s", url.hostname)
    except ValueError:  # its message can quote part of a password
        has_address = False
    if not has_address or url.scheme not in ("http", "https") or url.query or url.fragment:
        raise ValueError("it must be an http:// or https:// URL with no query")
    userinfo, separator, host = url.netloc.rpartition("@")
    host = host.lower().removesuffix(":443" if url.scheme == "https" else ":80")
    return urlunsplit((url.scheme, userinfo + separator + host, url.path.rstrip("/"), "", ""))


def _expand_home(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError(f"{path.parts[0]} is not a known home directory") from None


def strip_quotes(name: str, value: str) -> str:
    """Return a variable's value without the quotes and line ending that an env file can leave."""
    value = value.strip()
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
    return value[1:-1].strip() if is_quoted and "PASSWORD" not in name.upper() else value


def _remove_credentials(url: str) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", url)


HttpUrl = Annotated[str, AfterValidator(_normalize_http_url)]
_IgnoreCase = BeforeValidator(lambda value: value and value.lower())


class Settings(BaseSettings):
    """A group of variables. A required field's description says what to set it to."""

    model_config = SettingsConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _strip_values(cls, raw_values: dict[str, Any]) -> dict[str, Any]:
        """A blank variable counts as unset."""
        values = {k: strip_quotes(k, v) if isinstance(v, str) else v for k, v in raw_values.items()}
        return {name: value for name, value in values.items() if value != ""}

    @classmethod
    def load(cls) -> Self:
        try:
            return cls()
        except ValidationError as error:
            problems = [
                cls._describe_problem(str(problem["loc"][0]), problem["type"], problem["msg"])
                for problem in error.errors()
            ]
            raise UsageError(" ".join(problems)) from None

    @classmethod
    def _describe_problem(cls, field: str, problem: str, message: str) -> str:
        if problem == "missing":
            expected = cls.model_fields[field].description
            return f'{field.upper()} is not set. Set it to {expected}, or try "opslib demo".'
        return f"{field.upper()} is invalid: {message.removeprefix('Value error, ')}."


def require_settings(*groups: type[Settings]) -> None:
    """Raise one error that names every missing or invalid variable in `groups`."""
    problems = []
    for group in groups:
        try:
            group.load()
        except UsageError as error:
            problems.append(str(error))
    if problems:
        raise UsageError("\n".join(problems))


class RunSettings(Settings):
    opslib_runs: Annotated[Path, AfterValidator(_expand_home)] = Path("runs")
    opslib_operator: str | None = None


class AlertSettings(Settings):
    opslib_alert_webhook: SecretStr | None = None


class AlertFormatSettings(Settings):
    """Separate from AlertSettings, so that an invalid format can itself be alerted."""

    opslib_alert_format: Annotated[Literal["text", "teams"] | None, _IgnoreCase] = None


class SourceSettings(Settings):
    opslib_source: Annotated[Literal["api", "mongodb"], _IgnoreCase] = "api"


class EagleSettings(Settings):
    eagle_api_base: HttpUrl = Field(description="eagle-api's URL, ending in /api/public")
    seed_fetch_timeout_ms: int = Field(default=120_000, gt=0)

    @field_validator("eagle_api_base")
    @classmethod
    def _validate_api_base(cls, value: str) -> str:
        if not value.endswith("/api/public"):
            raise ValueError("it must end in /api/public")
        return value

    @property
    def identity(self) -> str:
        return _remove_credentials(self.eagle_api_base)


class MirrorSettings(Settings):
    cosmos_endpoint: str = Field(description="the mirror's URL")
    cosmos_nosql_database: str = "demi"
    cosmos_key: SecretStr | None = None
    opslib_ru_per_second: float = Field(default=2000, gt=0, allow_inf_nan=False)

    @field_validator("cosmos_endpoint")
    @classmethod
    def _validate_endpoint(cls, value: str) -> str:
        if value.startswith(SQLITE_PREFIX):
            return SQLITE_PREFIX + str(
                _expand_home(Path(value.removeprefix(SQLITE_PREFIX))).resolve()
            )
        url = _normalize_http_url(value)
        if urlsplit(url).path:
            raise ValueError("give the account's URL alone, with nothing after the host and port")
        if url.startswith("http://") and not is_loopback(url):
            raise ValueError("http:// is for an emulator on this machine; use https://")
        return url

    @property
    def sqlite_path(self) -> Path | None:
        endpoint = self.cosmos_endpoint
        return (
            Path(endpoint.removeprefix(SQLITE_PREFIX))
            if endpoint.startswith(SQLITE_PREFIX)
            else None
        )

    @property
    def identity(self) -> str:
        if self.sqlite_path:
            return self.cosmos_endpoint
        return f"{_remove_credentials(self.cosmos_endpoint)}/{self.cosmos_nosql_database}"


class PushSettings(Settings):
    demi_api_base: HttpUrl = Field(description="the URL of DEMI's gateway")
    demi_apim_key: SecretStr = Field(description="the gateway's subscription key")

    @property
    def identity(self) -> str:
        return _remove_credentials(self.demi_api_base)


class PublicSettings(Settings):
    demi_public_base: HttpUrl | None = None

    @field_validator("demi_public_base")
    @classmethod
    def _validate_public_base(cls, value: str | None) -> str | None:
        if value and value != _remove_credentials(value):
            raise ValueError("it must have no user name or password, since the check is anonymous")
        if value and value.endswith("/demi-search"):
            raise ValueError("the edge caches /demi-search for days; use /demi/api instead")
        return value


def is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")


class MongoSettings(Settings):
    mongodb_uri: SecretStr | None = None
    mongodb_service_host: str | None = Field(
        default=None, description="the host of Eagle's MongoDB (or set MONGODB_URI)"
    )
    mongodb_port: int = Field(default=27017, gt=0, lt=65536)
    mongodb_database: str = "epic"
    mongodb_username: str | None = None
    mongodb_password: SecretStr | None = None
    mongodb_authsource: str = "admin"

    @model_validator(mode="before")
    @classmethod
    def _omit_unused_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Kubernetes sets MONGODB_PORT to a URL, which is no error beside MONGODB_URI."""
        if not strip_quotes("mongodb_uri", str(values.get("mongodb_uri") or "")):
            return values
        return {name: values[name] for name in values.keys() & {"mongodb_uri", "mongodb_database"}}

    @field_validator("mongodb_uri")
    @classmethod
    def _validate_uri(cls, value: SecretStr | None) -> SecretStr | None:
        if value is None:
            return None
        # The driver would take anything else, or part of the password, for a host name.
        scheme, _, rest = value.get_secret_value().strip().partition("://")
        if scheme not in ("mongodb", "mongodb+srv"):
            raise ValueError("it must start with mongodb:// or mongodb+srv://")
        if set(rest.rpartition("@")[0]) & set("@/?"):
            raise ValueError("write @ in a password or an option as %40, / as %2F and ? as %3F")
        return value

    @field_validator("mongodb_service_host")
    @classmethod
    def _require_host_or_uri(cls, value: str | None, info: ValidationInfo) -> str | None:
        if not value and info.data.get("mongodb_uri", "invalid") is None:
            raise PydanticKnownError("missing")
        return value

    @property
    def uri(self) -> str:
        """Includes the credentials, so pass it only to the driver."""
        if self.mongodb_uri:
            return self.mongodb_uri.get_secret_value().strip()
        address = f"{self.mongodb_service_host}:{self.mongodb_port}/"
        if not (self.mongodb_username and self.mongodb_password):
            return f"mongodb://{address}"
        parts = (self.mongodb_username, self.mongodb_password.get_secret_value())
        user, password, source = (quote(p, safe="") for p in (*parts, self.mongodb_authsource))
        return f"mongodb://{user}:{password}@{address}?authSource={source}"

    @property
    def is_direct_connection(self) -> bool:
        """Whether to skip replica set discovery, whose addresses a port-forward cannot reach."""
        if not self.mongodb_uri:
            return True
        hosts = self._address.partition("/")[0]
        has_topology = re.search(r"(?i)[?&;](replicaSet|directConnection|loadBalanced)=", self.uri)
        is_local = re.fullmatch(r"(?i)(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", hosts)
        return bool(is_local) and not has_topology

    @property
    def database(self) -> str:
        return unquote(self._address.partition("/")[2]) or self.mongodb_database

    @property
    def identity(self) -> str:
        scheme, hosts = self.uri.partition("://")[0], self._address.partition("/")[0]
        return f"{scheme}://{hosts.lower()}/{self.database}"

    @property
    def _address(self) -> str:
        """`hosts/database`, without credentials or options."""
        return self.uri.partition("://")[2].partition("?")[0].rpartition("@")[2]


def get_source_settings_type() -> type[EagleSettings] | type[MongoSettings]:
    """Return the settings class of the source that OPSLIB_SOURCE selects."""
    return MongoSettings if SourceSettings.load().opslib_source == "mongodb" else EagleSettings
