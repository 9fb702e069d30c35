"""Runs one scenario against new servers, and counts its requests at the servers."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from operator import itemgetter
from pathlib import Path

import httpx

from benchmarks.resource_monitor import measure_commands
from benchmarks.run_history import copy_to_earlier_nights, get_latest_run
from opslib.common.clock import Clock
from opslib.demi.sqlite import SqliteStore
from opslib.demi.store import open_store
from opslib.sandbox.corpus import CorpusSize, build_project_rows, generate_corpus
from opslib.sandbox.drift import get_first_notification
from opslib.sandbox.mongod import convert_to_bson
from opslib.sandbox.seed import load_rows
from opslib.settings import MirrorSettings
from tests.support.servers import is_setting
from tests.support.servers.cosmos import create_scratch_database, get_cosmos_stats, run_cosmos
from tests.support.servers.mongo import create_scratch_collection, run_mongod
from tests.support.servers.tools import run_server

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Workload:
    """The corpus and servers of one `--size`. Latencies are seconds added to each response."""

    corpus_size: CorpusSize
    seed: int = 1
    is_rate_limited: bool = True
    eagle_latency: float = 0.030
    cosmos_latency: float = 0.005
    store: str = "cosmos"


@dataclass(frozen=True)
class Scenario:
    build_rows: Callable
    """One of the functions in `benchmarks.mirror`."""
    commands: Sequence[Sequence[str]]
    """Arguments to Python, measured together. They run in a temporary directory.

    In an argument, {run} is the latest run directory, and {document} is a new id each time.
    `_select_ids` defines the other names.
    """
    exit_codes: Sequence[int] = (0,)
    """The accepted exit codes of `commands`."""
    setup_commands: Sequence[Sequence[str]] = ()
    """They run first, unmeasured and without the rate limit."""
    source: str = "api"
    has_year_of_runs: bool = False
    """Whether the last run of `setup_commands` is copied to each night of the year before."""


def measure_scenarios(scenarios, workload, *, rounds=1, python=None):
    """Return the time, memory and requests of each scenario's median round.

    The scenarios share the servers of the first, and take turns, so that a change in the machine's
    speed affects them equally. `python` has another opslib installed.
    """
    scenario = scenarios[0]
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="opslib-bench-")))
        records = generate_corpus(workload.corpus_size, workload.seed)
        mirror_env, get_mirror_stats = _start_mirror(stack, workload, directory)
        _seed_mirror(scenario, records, mirror_env, directory)
        start_source = _start_mongodb if scenario.source == "mongodb" else _start_eagle_api
        source_env, reset_source, get_source_stats = start_source(stack, workload, records)
        names = _select_ids(records)
        document_ids = iter([r["_id"] for r in records if r["_schemaName"] == "Document"])
        del records
        # No inherited setting may point a job at a real system.
        env = {name: value for name, value in os.environ.items() if not is_setting(name)}
        env |= mirror_env | source_env | {"PYTHONPATH": "" if python else str(ROOT)}
        env |= {"XDG_STATE_HOME": str(directory / "state")}
        env["PATH"] = f"{Path(python or sys.executable).parent}{os.pathsep}{env['PATH']}"

        def expand_commands(commands):
            for arguments in commands:
                names["run"] = get_latest_run(directory / "runs")
                yield [python or sys.executable, *(text.format_map(names) for text in arguments)]

        for command in expand_commands(scenario.setup_commands):
            process = subprocess.run(command, cwd=directory, env=env, capture_output=True)
            if process.returncode not in (0, 3):
                raise RuntimeError(f"{command} failed:\n{process.stderr.decode()}")
        if scenario.has_year_of_runs:
            copy_to_earlier_nights(get_latest_run(directory / "runs"))
        reset_source()

        def measure_round(scenario):
            names["document"] = next(document_ids)
            before = {"eagle": get_source_stats(), "cosmos": get_mirror_stats()}
            result = measure_commands(expand_commands(scenario.commands), cwd=directory, env=env)
            if not set(result["exitCodes"]) <= set(scenario.exit_codes):
                raise RuntimeError(f"Exit codes {result['exitCodes']}, after:\n{result['output']}")
            after = {"eagle": get_source_stats(), "cosmos": get_mirror_stats()}
            report_sizes = [path.stat().st_size for path in directory.glob("runs/*/report.html")]
            result["reportMegabytes"] = round(max(report_sizes, default=0) / 1e6, 1)
            return result | {"source": scenario.source} | _subtract_counters(after, before)

        results = [list(map(measure_round, scenarios)) for _ in range(rounds)]
        return [
            sorted(samples, key=itemgetter("wallSeconds"))[rounds // 2]
            for samples in zip(*results, strict=True)
        ]


def _start_mirror(stack, workload, directory):
    """Return the variables that select an empty mirror, and a function that gets its counters."""
    if workload.store == "sqlite":
        SqliteStore.create(directory / "mirror.sqlite").close()
        return {"COSMOS_ENDPOINT": f"sqlite:///{directory}/mirror.sqlite"}, dict
    url = stack.enter_context(run_cosmos(latency=workload.cosmos_latency))
    return stack.enter_context(create_scratch_database(url)), lambda: get_cosmos_stats(url)


def _start_eagle_api(stack, workload, records):
    command = [sys.executable, "-m", "benchmarks.eagle_server", json.dumps(asdict(workload))]
    url = stack.enter_context(run_server(command, cwd=ROOT))
    return (
        {"EAGLE_API_BASE": f"{url}/api/public"},
        lambda: httpx.post(f"{url}/_limit", trust_env=False).raise_for_status(),
        lambda: httpx.get(f"{url}/_stats", trust_env=False).json(),
    )


def _start_mongodb(stack, workload, records):
    """No eagle-api runs and EAGLE_API_BASE is unset, so no request can go to one."""
    server_uri = stack.enter_context(run_mongod())
    documents = map(convert_to_bson, records)
    uri, collection = stack.enter_context(create_scratch_collection(server_uri, documents))
    collection.create_index("_schemaName", collation={"locale": "en", "strength": 2})

    def get_stats():
        status = collection.database.command("serverStatus")
        usage, counters = status["extra_info"], status["opcounters"]
        return {
            "requests": counters["query"] + counters["getmore"],
            "cpuSeconds": (usage["user_time_us"] + usage["system_time_us"]) / 1e6,
        }

    def flush_writes():
        collection.database.client.admin.command("fsync")

    return {"OPSLIB_SOURCE": "mongodb", "MONGODB_URI": uri}, flush_writes, get_stats


def _seed_mirror(scenario, records, mirror_env, directory):
    values = {name.lower(): value for name, value in mirror_env.items()}
    with closing(open_store(MirrorSettings(**values, opslib_ru_per_second=1e9), Clock())) as store:
        load_rows(store, ((kind.container, row) for kind, row in scenario.build_rows(records)))
    projects = [row for row in build_project_rows(records) if row["trackProjectId"]]
    (directory / "track.json").write_text(json.dumps([row["sources"]["track"] for row in projects]))


def _select_ids(records):
    def get_largest_parent(schema, field):
        parents = Counter(record[field] for record in records if record["_schemaName"] == schema)
        return parents.most_common(1)[0][0]

    return {
        "notification": get_first_notification(records),
        "largest_period": get_largest_parent("Comment", "period"),
        "largest_project": get_largest_parent("Document", "project"),
    }


def _subtract_counters(after, before):
    return {
        name: _subtract_counters(value, before.get(name, {}))
        if isinstance(value, dict)
        else value - before.get(name, 0)
        for name, value in after.items()
    }
