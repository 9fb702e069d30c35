"""The checks of the settings and the systems. None of them writes."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from enum import Enum, StrEnum, auto
from functools import partial
from typing import NamedTuple

from more_itertools import first

from opslib.common.clock import Clock
from opslib.common.redaction import redact_secrets
from opslib.demi.public_client import PublicClient
from opslib.demi.push_client import PushClient
from opslib.demi.store import Store
from opslib.eagle.api.pages import Page
from opslib.eagle.api.source import ApiSource
from opslib.eagle.mongo.repository import MongoRepository
from opslib.eagle.source import Source
from opslib.errors import OpsError, ReadError, StoreError, UsageError
from opslib.model.kinds import COMMENTS, CONTAINERS, KINDS, PERIODS
from opslib.runs import pairing
from opslib.settings import MirrorSettings, MongoSettings, PublicSettings, PushSettings, Settings
from opslib.sync.engine import SyncEngine

MAX_INITIAL_FAILURES = 2
"""If this many checks of a system fail before any passes, its other checks are skipped."""
MAX_CLOCK_OFFSET_SECONDS = 60


class Check(Enum):
    SOURCE_SETTINGS = auto()
    MIRROR_SETTINGS = auto()
    SOURCE = auto()
    DATASET = auto()
    RATE_LIMIT = auto()
    CLOCK = auto()
    MIRROR_CONNECTION = auto()
    CONTAINER = auto()
    PROJECT_COVERAGE = auto()
    MIRROR_PAIRING = auto()
    MONGODB = auto()
    GATEWAY = auto()
    GATEWAY_PAIRING = auto()
    PUBLIC_SITE = auto()
    RULES = auto()


class CheckState(StrEnum):
    OK = "ok"
    PROBLEM = "problem"
    WARNING = "warning"
    SKIPPED = "skipped"


class CheckResult(NamedTuple):
    check: Check
    state: CheckState
    detail: str
    subject: str = ""
    """The dataset, container or kind, for a check that runs once for each."""
    exit_code: int = 0


def run_check(check: Check, describe: Callable[[], str], subject: str = "") -> CheckResult:
    """Call `describe`, which returns the detail of a passed check or raises OpsError."""
    try:
        return CheckResult(check, CheckState.OK, redact_secrets(describe()), subject)
    except OpsError as error:
        detail = redact_secrets(str(error))
        return CheckResult(check, CheckState.PROBLEM, detail, subject, error.exit_code)


def is_configured(*settings_types: type[Settings]) -> bool:
    """Return whether any variable of `settings_types` is set."""
    names = (name.upper() for group in settings_types for name in group.model_fields)
    return any(os.environ.get(name, "").strip() for name in names)


def describe_mirror_settings() -> str:
    settings = MirrorSettings.load()
    if settings.sqlite_path:
        return settings.identity
    client_id = os.environ.get("AZURE_CLIENT_ID", "").strip() or "that Azure finds on this host"
    credential = "COSMOS_KEY" if settings.cosmos_key else f"the identity {client_id}"
    return f"{settings.identity}, with {credential}, at {settings.opslib_ru_per_second:,.0f} RU/s"


def check_source(source: Source) -> Iterator[CheckResult]:
    """Check that each kind can be read, then the rate limit and the clock."""
    counts: dict[str, int] = {}
    responses: dict[str, tuple[Page, Mapping[str, str]]] = {}
    kinds = {kind.dataset: kind for kind in KINDS.values() if kind.dataset}

    def describe_dataset(dataset: str) -> str:
        if isinstance(source, ApiSource):
            responses[dataset] = source.fetch_first_page(dataset)
            counts[dataset] = responses[dataset][0].total
        else:
            counts[dataset] = source.count_records(kinds[dataset])
        return f"{counts[dataset]:,} published"

    for index, dataset in enumerate(kinds):
        if index == MAX_INITIAL_FAILURES and not counts:
            yield CheckResult(Check.DATASET, CheckState.SKIPPED, "Eagle failed.", "other datasets")
            return
        result = run_check(Check.DATASET, partial(describe_dataset, dataset), dataset)
        yield result._replace(state=CheckState.WARNING) if counts.get(dataset) == 0 else result
    if isinstance(source, ApiSource):
        period_response = responses.get(str(PERIODS.dataset))
        yield _check_period_comments(source, period_response[0] if period_response else None)
        yield _check_rate_limit([*responses.values()][-1][1], source.usage.throttled)
    else:
        yield run_check(
            Check.DATASET, lambda: f"{source.count_records(COMMENTS):,} published", COMMENTS.name
        )
    yield _check_clock(source.get_clock_offset())


def check_containers(store: Store) -> Iterator[CheckResult]:
    """Check that each container exists, has DEMI's partition key, and can be queried."""
    exit_codes: set[int] = set()
    for index, container in enumerate(CONTAINERS):
        # A missing container fails quickly, with exit code 2. Any other failure can be slow.
        if index == MAX_INITIAL_FAILURES and exit_codes == {StoreError.exit_code}:
            detail = "The first containers failed."
            yield CheckResult(Check.CONTAINER, CheckState.SKIPPED, detail, "other containers")
            return
        result = run_check(Check.CONTAINER, partial(_probe_container, store, container), container)
        exit_codes.add(result.exit_code)
        yield result


def describe_project_coverage(engine: SyncEngine) -> str:
    published_count, stored_count = engine.check_project_coverage(force=False)
    return f"the mirror stores {stored_count:,} of Eagle's {published_count:,} published projects"


def describe_pairing(target: str, source_name: str, source_identity: str) -> str:
    """Raise UsageError if `target` is paired with another source, as a live run would."""
    requested = pairing.Pairing(
        target=target, source_name=source_name, source_identity=source_identity, run=""
    )
    if conflict := pairing.check_pairing(requested, any_type=True):
        raise UsageError(conflict)
    runs = [p.run for p in pairing.find_pairings(target) if p.source_name == source_name]
    return f"paired with this source by run {runs[0]}" if runs else "not paired yet"


def read_mongo_identity() -> str:
    with closing(MongoRepository(MongoSettings.load())) as repository:
        return repository.get_identity()


def describe_mongodb() -> str:
    return f"{MongoSettings.load().identity} is the primary, and stores {read_mongo_identity()}"


def describe_gateway(clock: Clock) -> str:
    settings = PushSettings.load()
    with closing(PushClient(settings, clock, rate=1)) as client:
        client.check_gateway()
    return f"{settings.identity} responds; only a push can verify the path and the key"


def _check_period_comments(source: Source, periods: Page | None) -> CheckResult:
    if not (periods and periods.records):
        return CheckResult(Check.DATASET, CheckState.SKIPPED, "No period was read.", COMMENTS.name)
    period_id = periods.records[0]["_id"]

    def describe_comments() -> str:
        batch = next(source.scan_records(COMMENTS, parent_keys=[period_id]), None)
        if batch is None:
            raise ReadError("Eagle returned a period with a malformed id.")
        for message in batch.failed_parents.values():
            raise ReadError(message)
        return f"{len(batch.records):,} published in period {period_id}"

    return run_check(Check.DATASET, describe_comments, COMMENTS.name)


def _check_rate_limit(headers: Mapping[str, str], throttled_count: int) -> CheckResult:
    limit = "; ".join(f"{k}: {v}" for k, v in headers.items() if k.lower().startswith("ratelimit"))
    if throttled_count:
        detail = f"Eagle returned HTTP 429, so another client shares this address's limit. {limit}"
    elif not limit:
        detail = "Eagle advertises none, so runs slow down only after an HTTP 429."
    else:
        return CheckResult(Check.RATE_LIMIT, CheckState.OK, limit)
    return CheckResult(Check.RATE_LIMIT, CheckState.WARNING, detail.strip())


def _check_clock(offset_seconds: float) -> CheckResult:
    if abs(offset_seconds) <= MAX_CLOCK_OFFSET_SECONDS:
        return CheckResult(Check.CLOCK, CheckState.OK, "within a minute of Eagle's")
    direction = "behind" if offset_seconds > 0 else "ahead of"
    detail = f"This host is {abs(offset_seconds):,.0f} s {direction} Eagle, and dates its runs so."
    return CheckResult(Check.CLOCK, CheckState.WARNING, detail)


def _probe_container(store: Store, container: str) -> str:
    actual, expected = store.get_partition_field(container), CONTAINERS[container]
    if actual != expected:
        raise StoreError(
            f"It is partitioned by /{actual}, and opslib expects /{expected}. Do not run live. "
            "Check COSMOS_NOSQL_DATABASE, or update opslib if DEMI has changed."
        )
    store.get_latest_rows(container, 1, fields=["id"])  # a role can allow metadata but not queries
    return f"partitioned by /{actual}, and readable"


def check_public_site(open_client: Callable[[], PublicClient | None]) -> CheckResult:
    """Ask each route for a row that should be public. One that fails makes a takedown exit 3."""
    if not is_configured(PublicSettings):
        detail = "Not set. With DEMI_PUBLIC_BASE, a takedown checks what the public is served."
        return CheckResult(Check.PUBLIC_SITE, CheckState.SKIPPED, detail)
    failures: dict[str, str] = {}

    def describe_routes() -> str:
        client = open_client()
        reasons = client.check_routes() if client else {}
        failures.update((route, reason) for route, reason in reasons.items() if reason)
        if len(failures) == len(reasons):
            raise OpsError(f"DEMI_PUBLIC_BASE serves no public row: {first(failures.values())}.")
        detail = f"{len(reasons) - len(failures)} of {len(reasons)} routes serve a public row"
        return "; ".join([detail, *(f"{route}: {reason}" for route, reason in failures.items())])

    result = run_check(Check.PUBLIC_SITE, describe_routes)
    has_warning = failures and result.state is CheckState.OK
    return result._replace(state=CheckState.WARNING) if has_warning else result
