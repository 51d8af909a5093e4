"""The same operations on ten times the data, and memory over many turns."""

import os
import resource
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from django.db import connections

from benchmarks import servers, workloads
from benchmarks.timing import blocking, interleave, table
from benchmarks.workloads import TEXT, TTL, bot, message, new_store
from chat_state import Channel
from chat_state.runtime.engine.admission import Admission
from chat_state.runtime.engine.runner import Runner
from chat_state.stores import DatabaseStore, StateStore
from chat_state.stores.backend import Put
from chat_state.stores.kinds import STATE, SUBSCRIPTION

KEYS, CONVERSATIONS, WAITING = 100_000, 10_000, 100
CORES = os.sched_getaffinity(0)


def filled_postgres(times: int) -> StateStore:
    store = servers.empty_store("postgres", times)
    assert isinstance(store, DatabaseStore)
    alias, later = store.using, "date_part('epoch', now()) + 7200 + n / 1e3"
    row = {"id": "md5(n::text) || '00000000'", "prefix": "'chat_state'"}
    servers.fill(alias, "cacheentry", KEYS * times, key="n", value="n", expires_at=later, **row)
    count, named = CONVERSATIONS * times, row | {"channel": "'bot'", "key": "n"}
    servers.fill(alias, "finishedevent", count, expires_at=later, **row)
    servers.fill(alias, "subscription", count, **named)
    servers.fill(alias, "threadstate", count, value="n", tag="n", **named)
    idle = {"scope": "'s'", "version": "n", "last": 1, "unfinished": 0, "waiting": 0}
    servers.fill(alias, "conversation", count, expires_at=later, **idle, **named)
    return store


def filled_redis(times: int) -> StateStore:
    fill = (
        "for n = 1, ARGV[2] do redis.call('SET', 'chat_state:' .. ARGV[1] .. n, n, 'EX', 7200) end"
    )
    servers.redis(times).eval(fill, 0, "value:", KEYS * times)
    servers.redis(times).eval(fill, 0, "receipt:", CONVERSATIONS * times)
    store = servers.empty_store("redis", times)
    for kind in (STATE, SUBSCRIPTION):
        rows = ({"id": f"{number:040}", "scope": "s"} for number in range(CONVERSATIONS * times))
        servers.put_many(store, (Put(kind, row) for row in rows))
    return store


def through_a_queue(store: StateStore, depth: int) -> Callable[[int], object]:
    channel = bot(store, max_pending=2 * depth)

    def record(number: int) -> None:
        Admission(channel.setup, message(number, "queue")).admit()

    def record_one_and_run_one(number: int) -> None:
        record(number)
        runner = Runner(channel.setup, channel.scope.conversation("queue"), is_task=True)
        runner.run_next()
        assert runner.count == 1

    for number in range(-depth, 0):
        record(number)
    return record_one_and_run_one


def on_a_history(store: StateStore, size: int) -> dict[str, Callable[[int], object]]:
    channel = bot(store, history=size)
    scope, thread = channel.scope, channel.thread("c", user_id="u")
    if isinstance(store, DatabaseStore):
        now = "date_part('epoch', now())"
        timed = {"position": "n - 1", "created_at": now, "expires_at": f"{now} + {TTL}"}
        servers.fill_entries(store.using, store.key_prefix, scope, size, **timed)
    else:
        for _ in range(size):
            thread.transcript.append(TEXT)
    return {
        "transcript: last 20": lambda number: thread.transcript.last(20)[19],
        "transcript: everyone's last 20": lambda _: thread.transcript.last(20, everyone=True)[19],
        "transcript: append at the cap": lambda number: thread.transcript.append(TEXT),
    }


def work_on(store: StateStore, times: int) -> dict[str, Callable[[int], object]]:
    channel = bot(store)
    return workloads.operations(store) | {
        "dispatch": lambda number: channel.dispatch(message(number, f"new {number}")),
        "a turn through the queue": through_a_queue(store, WAITING * times),
        **on_a_history(store, 100 if times == 1 else 100_000),
    }


@contextmanager
def settled(stores: Iterable[StateStore]) -> Iterator[None]:
    """For comparing stores that have just been filled."""
    for store in stores:
        if isinstance(store, DatabaseStore):
            servers.sql(store.using, "VACUUM ANALYZE")
            servers.sql(store.using, "CHECKPOINT")
            # Left to the scheduler, one of the two would share our core, and so seem faster.
            os.sched_setaffinity(servers.sql(store.using, "SELECT pg_backend_pid()"), {max(CORES)})
    os.sched_setaffinity(0, {min(CORES)})
    yield
    os.sched_setaffinity(0, CORES)


def growth(make: Callable[[int], StateStore]) -> Iterator[list[object]]:
    stores = {times: make(times) for times in (1, 10)}
    small, large = (work_on(store, times) for times, store in stores.items())
    with settled(stores.values()):
        for name in small:
            one, ten = interleave(
                {"1": blocking(small[name]), "10": blocking(large[name])}, 100, 10
            ).values()
            yield [name, one, ten, f"{ten.median / one.median:.2f}"]


def memory(channel: Channel) -> Iterator[str]:
    for number in range(1, 100_001):
        channel.dispatch(message(number, f"c{number % 5000}"))
        if number in (1000, 10_000, 100_000):
            with open("/proc/self/statm") as statm:
                yield f"{int(statm.read().split()[1]) * resource.getpagesize() / 2**20:.1f}"


def run() -> None:
    for name, make in (("PostgreSQL", filled_postgres), ("Redis", filled_redis)):
        header = ["Work", "Small", "Large", "Large ÷ small"]
        table(f"Ten times the data, {name}: median (p99) in ms", header, growth(make))
    servers.sql("postgres", "SET synchronous_commit = off")  # Nothing here is timed.
    table(
        "Resident memory in MiB, after so many turns",
        ["Store", "1,000", "10,000", "100,000"],
        ([backend, *memory(bot(new_store(backend)))] for backend in ("postgres", "redis")),
    )
    connections.close_all()
