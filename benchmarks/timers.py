"""What pending timers cost a dispatch, what an idle process sends, and how late a timer fires."""

from collections.abc import Iterator
from time import monotonic, sleep
from unittest import mock

from benchmarks import scale, servers
from benchmarks.timing import Timing, blocking, interleave, table
from benchmarks.workloads import bot, message, new_store
from chat_state import Channel, StoreConfig
from chat_state.runtime import registry
from chat_state.runtime.upkeep.watcher import watcher
from chat_state.stores import DatabaseStore, RedisStore, StateStore
from chat_state.testing.helpers import wait_until
from tests.support import backends

TIMERS, IDLE_SECONDS, DAY = 1_000_000, 20, 86_400
# Copies conversation ARGV[2], with its timer ARGV[3], under the numbers ARGV[5] to ARGV[6].
COPY = """local p, conversation, timer, scope = unpack(ARGV, 1, 4)
local due = redis.call('ZSCORE', p .. 'due:' .. conversation, timer)
for n = ARGV[5], ARGV[6] do
  local id = string.format('%040d', n)
  redis.call('COPY', p .. 'head:' .. conversation, p .. 'head:' .. id)
  redis.call('COPY', p .. 'turn:' .. timer, p .. 'turn:' .. id)
  redis.call('ZADD', p .. 'due:' .. id, due, id)
  redis.call('ZADD', p .. 'due-in:' .. scope, due + n / 1000, '"' .. n .. '"')
end"""


def add_timers(channel: Channel) -> None:
    """One through the API, and copies of it, each in a conversation of its own."""
    channel.thread("first").schedule("remind", after=DAY)
    store, scope = channel.store, channel.scope
    if not isinstance(store, DatabaseStore):
        assert isinstance(store, RedisStore)
        [timer] = store.storage.turns.by_due_time(scope.conversation("first"))
        first = (f"{store.key_prefix}:", timer.conversation.id, timer.id, scope.id)
        for start in range(0, TIMERS, 10_000):
            servers.redis(2).eval(COPY, 0, *first, start, start + 9999)
        return
    own_id = "md5(n::text) || '00000000'"
    servers.copy(store.using, "conversation", TIMERS, id=own_id, key="n", due_at="due_at + n / 1e3")
    own = {"conversation": "n", "conversation_ref": own_id, "queued_at": "queued_at - n / 1e3"}
    servers.copy(store.using, "turn", TIMERS, id=own_id, **own)


def dispatch_beside_timers(backend: str) -> list[object]:
    without, beside = (bot(servers.empty_store(backend, number)) for number in (3, 2))
    add_timers(beside)
    with scale.settled([without.store, beside.store]):
        none, many = interleave(
            {
                "none": blocking(lambda n: without.dispatch(message(n, f"new {n}"))),
                "many": blocking(lambda n: beside.dispatch(message(n, f"new {n}"))),
            },
            100,
            10,
        ).values()
    return [none, many, f"{many.median / none.median:.2f}"]


def watched(store: StateStore) -> Iterator[object]:
    registry.channels.clear()
    channels = [Channel(n, delivery="background", store=StoreConfig(adapter=store)) for n in "abc"]
    watcher.start()
    wait_until(lambda: "cleanup_expired" in store.storage.jobs.last_runs("cleanup_expired"))
    sleep(1)
    with servers.counted(store) as statements:
        sleep(IDLE_SECONDS)
    yield f"{len(statements) / IDLE_SECONDS:.2f}"

    late: list[float] = []
    channels[0].on_timer("ring")(lambda thread, timer: late.append(monotonic() - timer.data))
    for horizon in (60, 0):  # With none, it is found as one that another process set.
        with mock.patch.object(channels[0].setup.delivery, "horizon", return_value=horizon):
            for number in range(100):
                delay = 1 + number / 33
                channels[0].thread(str(number)).schedule("ring", monotonic() + delay, after=delay)
            wait_until(lambda: len(late) == 100)
        yield Timing.of(late)
        late.clear()
    registry.channels.clear()


def run() -> None:
    table(
        "A dispatch beside 1,000,000 pending timers: median (p99) in ms",
        ["Store", "None", "1,000,000", "Ratio"],
        ([backend, *dispatch_beside_timers(backend)] for backend in ("postgres", "redis")),
    )
    servers.reset()
    table(
        "Background delivery with three channels. Lateness is the median (p99) in ms",
        ["Store", "Statements a second, idle", "Late, own timer", "Late, another process's"],
        ([backend, *watched(new_store(backend))] for backend in backends.DURABLE),
    )
