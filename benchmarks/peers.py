"""Us beside chat-sdk, Django's DatabaseCache and the bare driver."""

from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from statistics import median
from time import perf_counter, thread_time

from django.core.cache.backends.db import DatabaseCache
from django.core.management import call_command
from django.test import override_settings

from benchmarks import chart, rival, servers, workloads
from benchmarks.floor import PostgresFloor, RedisFloor
from benchmarks.timing import Batch, Timing, awaited, blocking, interleave, loop, table
from benchmarks.workloads import STATE, TTL, bot, message, new_store

DISPATCH, EMPTY = "dispatch with state and transcript", "dispatch, empty handler"
COLUMNS = ["ours", "ours, async", "chat-sdk", "floor", "DatabaseCache"]
SETUPS = [
    ("PostgreSQL", "postgres", "everysec"),
    ("Redis, appendfsync always", "redis", "always"),
    ("Redis, appendfsync everysec", "redis", "everysec"),
]
Results = dict[str, dict[str, Timing]]


class CacheRouter:
    def db_for_write(self, model: type, **hints: object) -> str:
        return "postgres"

    db_for_read = db_for_write


def database_cache() -> dict[str, Callable[[int], object]]:
    call_command("createcachetable", "bench_cache", database="postgres")
    cache = DatabaseCache("bench_cache", {"OPTIONS": {"MAX_ENTRIES": 10**9}})
    cache.set("k", STATE, TTL)
    return {
        "get": lambda number: cache.get("k"),
        "set": lambda number: cache.set("k", STATE, TTL),
        "set_if_absent": lambda number: cache.add(f"new:{number}", True, TTL),
    }


def ours(backend: str) -> dict[str, dict[str, Batch]]:
    store = new_store(backend)
    full, empty = bot(store, workloads.converse), bot(store)
    work = workloads.operations(store)
    work[DISPATCH] = lambda number: full.dispatch(message(number))
    work[EMPTY] = lambda number: empty.dispatch(message(number))
    work["dispatch, duplicate"] = lambda number: empty.dispatch(message(0))
    return {name: {"ours": blocking(each)} for name, each in work.items()}


def contest(backend: str) -> Results:
    field, wait = ours(backend), loop.run_until_complete
    state = wait(rival.connect(backend))
    for name, work in wait(rival.operations(state)).items():
        field[name]["chat-sdk"] = awaited(work)
    field[DISPATCH]["chat-sdk"] = awaited(wait(rival.dispatcher(state)))
    for name, each in workloads.async_operations(new_store(backend)).items():
        field[name]["ours, async"] = awaited(each)
    channel = bot(new_store(backend), workloads.aconverse)
    field[DISPATCH]["ours, async"] = awaited(lambda number: channel.adispatch(message(number)))
    floor = PostgresFloor() if backend == "postgres" else RedisFloor()
    for name, call in workloads.operations(floor).items():
        field[name]["floor"] = blocking(call)
    for name, call in database_cache().items() if backend == "postgres" else ():
        field[name]["DatabaseCache"] = blocking(call)
    results = {}
    for name, contenders in field.items():
        if backend == "postgres":
            servers.sql(backend, "VACUUM ANALYZE")
        results[name] = interleave(contenders, 40, 25)
    wait(state.disconnect())
    return results


def rows(results: Results) -> Iterator[list[object]]:
    for name, times in results.items():
        ratios = [
            f"{times[over].median / times[under].median:.2f}"
            if {over, under} <= times.keys()
            else ""
            for over, under in (("chat-sdk", "ours"), ("ours", "floor"))
        ]
        yield [name, *(times.get(column, "") for column in COLUMNS), *ratios]


def shares(backend: str) -> list[str]:
    """Our thread's time on the processor, and the rest, which is the server's and the wire's."""
    channel, own, waiting = bot(new_store(backend), workloads.converse), [], []
    for number in range(1000):
        started_at, used = perf_counter(), thread_time()
        channel.dispatch(message(number))
        own.append(thread_time() - used)
        waiting.append(perf_counter() - started_at - own[-1])
    return [backend, *(f"{1000 * median(times):.2f}" for times in (own, waiting))]


def run() -> None:
    results = {}
    for name, backend, fsync in SETUPS:
        servers.redis().flushall()
        servers.redis().config_set("appendfsync", fsync)
        with override_settings(DATABASE_ROUTERS=[CacheRouter()]):
            results[name] = contest(backend)
        title = f"{name}, beside chat-sdk {version('chat-sdk')}: median (p99) in ms"
        table(title, ["Work", *COLUMNS, "chat-sdk ÷ ours", "ours ÷ floor"], rows(results[name]))
    header = ["Store", "In our process", "Waiting for the server"]
    table(f"A {DISPATCH}: median in ms", header, map(shares, ("postgres", "redis")))
    fields = {backend: ours(backend) for backend in ("sqlite", "mariadb")}
    alone = (
        [name, *interleave({b: field[name]["ours"] for b, field in fields.items()}, 10).values()]
        for name in fields["sqlite"]
    )
    table("Us alone: median (p99) in ms", ["Work", *fields], alone)
    groups = {
        f"{label}: {setup}": results[setup][name]
        for label, name in (("Store turn", "store turn"), ("Whole dispatch", DISPATCH))
        for setup, _, _ in SETUPS[::2]
    }
    Path("benchmark.svg").write_text(chart.draw(groups))
    print("\nThe chart is in benchmark.svg.")
