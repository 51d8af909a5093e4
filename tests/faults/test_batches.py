"""The store calls of async code travel in batches, and each keeps the guarantees of a lone call."""

import asyncio
import gc
import os
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib import import_module
from uuid import uuid4

import pytest
from django.core.management import call_command
from django.db import IntegrityError, connections, transaction

from chat_state import TranscriptsConfig, models, stores
from chat_state.exceptions import LeaseLost, StoreUnavailable
from chat_state.internals import running_loop
from chat_state.process.batching import Batcher
from chat_state.process.waiting import run_on_loop
from chat_state.runtime.engine.admission import Admission
from chat_state.runtime.engine.claims import lease_terms
from chat_state.stores.chat.fences import StepRecorded
from chat_state.stores.chat.threads import new_state
from chat_state.stores.codec import MAX_BYTES
from chat_state.stores.database.database import Database
from chat_state.stores.database.side_connections import MAX_CONNECTIONS, side_connections
from chat_state.stores.records import Fence, Step
from chat_state.testing.helpers import wait_until
from example_project.environment import database_from_url
from tests.support import backends, sites
from tests.support.eleven import FileStore
from tests.support.events import mention
from tests.support.servers import PgBouncer, Postgres

pytestmark = pytest.mark.backends(*backends.DURABLE)
POSTGRES = pytest.mark.backends("postgres")
DATABASES = pytest.mark.backends(*backends.DATABASES)
SERVERS = pytest.mark.backends("postgres", "mariadb", "redis")
KEYS = [f"k{number}" for number in range(12)]
ONE_EACH = [1] * len(KEYS)


def pipeline():
    pytest.importorskip("psycopg")
    return import_module("chat_state.stores.database.pipeline")


@pytest.fixture(autouse=True)
def batches(monkeypatch):
    """The size of each batch that is sent."""
    sizes, init = [], Batcher.__init__

    def counting(self, send, most):
        init(self, lambda requests: sizes.append(len(requests)) or send(requests), most)

    monkeypatch.setattr(Batcher, "__init__", counting)
    return sizes


def together(calls):
    """Each call's result or error."""

    async def main():
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(main())


def appends(store, keys=KEYS):
    """Writes that show it if they are made twice."""
    return [store.alist_append(key, key) for key in keys]


def assert_appended_once(store, keys=KEYS):
    assert [store.list_range(key) for key in keys] == [[key] for key in keys]


def amid_others(store, call):
    """The call's outcome. Those before and after it in its batch must not notice it."""
    others = appends(store)
    outcomes = together([*others[:6], call, *others[6:]])
    own = outcomes.pop(6)
    assert outcomes == ONE_EACH
    assert_appended_once(store)
    return own


def query(alias, statement):
    with connections[alias].cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def another_alias(backend, **settings):
    alias = f"other{uuid4().hex}"  # Our threads keep their connections by alias.
    connections.settings[alias] = connections.settings[backends.alias_of(backend)] | settings
    try:
        yield alias
    finally:
        side_connections.close_idle()
        connections[alias].close()
        del connections[alias], connections.settings[alias]


def run_crowd(make_channel, store, count=30):
    """Each of so many async turns must take effect once."""
    channel, replies = make_channel(adapter=store, transcripts=TranscriptsConfig()), Counter()
    names = [uuid4().hex for _ in range(count)]

    @channel.on_message
    async def answer(thread, message):
        await thread.aupdate_state(lambda n: (n or 0) + 1)
        await thread.aonce("reply", lambda: replies.update([thread.conversation]))

    outcomes = together(channel.adispatch(mention(conversation=n, actor=n)) for n in names)
    assert outcomes == ["handled"] * count
    assert [(channel.thread(n).state(), replies[n]) for n in names] == [(1, 1)] * count


def test_calls_that_are_made_at_once_travel_together(store, batches):
    assert together(appends(store)) == ONE_EACH
    assert batches[0] == len(KEYS)
    assert_appended_once(store)


def test_the_calls_of_many_turns_travel_together(make_channel, store, batches):
    run_crowd(make_channel, store)
    assert sum(batches) > 3 * len(batches)


# A crash


class ForgetfulPostgres(Postgres):
    """Its crash loses every commit that nobody has waited for."""

    def command(self):
        # Only the server crashes and not the machine, so it is enough that a flush writes.
        quiet = ["fsync=off", "wal_writer_delay=10s", "autovacuum=off", "bgwriter_lru_maxpages=0"]
        return [*super().command(), *(f"--{setting}" for setting in quiet)]

    def stop_background_flushes(self, alias):
        """A long delay is not enough, since a commit can wake the WAL writer."""
        idle = "backend_type = 'walwriter' AND wait_event_type = 'Activity'"
        found = wait_until(lambda: query(alias, f"SELECT pid FROM pg_stat_activity WHERE {idle}"))
        self._wal_writer = found[0][0]
        os.kill(self._wal_writer, signal.SIGSTOP)

    def stop(self):
        if wal_writer := vars(self).pop("_wal_writer", None):
            os.kill(wal_writer, signal.SIGKILL)
        super().stop()

    def crash(self):
        self.stop()
        connections.close_all()
        self.start()


@pytest.fixture(scope="module")
def server():
    with sites.need(ForgetfulPostgres)() as started:
        yield started


@pytest.fixture
def fragile(backend, server):
    """A store on that server."""
    with another_alias(backend, **{"OPTIONS": {}} | database_from_url(server.url)) as alias:
        call_command("migrate", "chat_state", database=alias, verbosity=0)
        server.stop_background_flushes(alias)
        yield stores.DatabaseStore(using=alias, key_prefix=uuid4().hex)


@POSTGRES
@pytest.mark.parametrize("count", [1, len(KEYS)])
def test_an_answered_batch_survives_a_crash(server, fragile, batches, count):
    assert together(appends(fragile, KEYS[:count])) == [1] * count
    server.crash()
    assert batches == [count]
    assert_appended_once(fragile, KEYS[:count])


@POSTGRES
@pytest.mark.parametrize("is_redelivered", [True, False])
def test_a_duplicate_of_an_unflushed_turn_survives_a_crash(
    make_channel, server, fragile, children, is_redelivered
):
    """Without the redelivery the turn is lost, which shows that it had not been flushed."""
    channel = make_channel(adapter=fragile)
    channel.on_message(lambda thread, message: None)

    def admit_with_no_flush():
        connections.settings[fragile.using]["OPTIONS"] = {"options": "-c synchronous_commit=off"}
        return Admission(channel.setup, mention()).admit(lease_terms(channel.setup)).claim.turn.id

    turn_id = children.fork(admit_with_no_flush).result()
    if is_redelivered:
        assert together([channel.adispatch(mention())]) == ["duplicate"]
    server.crash()
    assert len(fragile.storage.turns.find([turn_id])) == is_redelivered


@POSTGRES
@pytest.mark.parametrize("free_pipelines", [1, 0])
def test_a_write_that_is_found_after_its_batch_was_lost_survives_a_crash(
    server, fragile, monkeypatch, free_pipelines
):
    end_waiting = "SELECT pg_terminate_backend(pid, 30000) FROM pg_locks WHERE NOT granted"
    with ThreadPoolExecutor(1) as pool, transaction.atomic(fragile.using):
        query(fragile.using, "LOCK chat_state_jobrun IN EXCLUSIVE MODE")  # The flush writes there.
        sending = pool.submit(together, [fragile.aset(key, key) for key in KEYS])
        wait_until(lambda: query(fragile.using, end_waiting))
        assert {type(outcome) for outcome in sending.result()} == {StoreUnavailable}
    monkeypatch.setattr(pipeline(), "MAX_PIPELINES", free_pipelines)
    assert together(map(fragile.aget, KEYS)) == KEYS
    server.crash()
    assert [*map(fragile.get, KEYS)] == KEYS


# A connection that is lost or silent


@SERVERS
@pytest.mark.parametrize("what", ["loss", "request_loss"])
def test_a_batch_that_is_lost_is_not_sent_again(backend, store, proxy, what):
    # MariaDB has a hundred round trips in a batch, where the others have one.
    share, answered, rounds = 0.01 if backend == "mariadb" else 0.2, {}, iter(range(1000))
    getattr(proxy, what).value = share
    while proxy.lost.value < 6:
        keys = [f"{number}{key}" for number in [next(rounds)] for key in KEYS]
        answered |= zip(keys, together(appends(proxy.store, keys)), strict=True)
    for key, outcome in answered.items():
        possible = [[], [key]] if isinstance(outcome, StoreUnavailable) else [[key]]
        assert store.list_range(key) in possible
        assert outcome == 1 or isinstance(outcome, StoreUnavailable)


@SERVERS
@pytest.mark.parametrize("what", ["loss", "request_loss"])
def test_lost_batches_repeat_no_write_of_a_turn_and_lose_none(
    make_channel, backend, store, proxy, batches, what
):
    channel = make_channel(
        adapter=proxy.store, concurrency="serial", transcripts=TranscriptsConfig()
    )
    replies, names = Counter(), []

    @channel.on_message
    async def answer(thread, message):
        await thread.aupdate_state(lambda n: (n or 0) + 1)
        await thread.aonce("reply", lambda: replies.update([thread.conversation]))
        await thread.acallback("more", None)

    async def send_until_accepted(name):
        while True:
            with suppress(StoreUnavailable):
                return await channel.adispatch(mention(conversation=name, actor=name))

    def is_drained():
        return channel.resume() >= 0 and not list(store.storage.turns.busy(channel.scope))

    getattr(proxy, what).value = 0.005 if backend == "mariadb" else 0.1
    while proxy.lost.value < 8:
        names += (crowd := [uuid4().hex for _ in range(20)])
        assert {*together(map(send_until_accepted, crowd))} <= {"handled", "queued", "duplicate"}
    getattr(proxy, what).value = 0
    wait_until(is_drained)
    assert max(batches) >= 10 and channel.failed() == []
    for name in names:
        export = channel.export_user(f"web:{name}")
        counts = len(export["transcripts"]), len(export["actions"])
        assert (channel.thread(name).state(), replies[name], *counts) == (1, 1, 1, 1)


@POSTGRES
def test_a_lost_batch_is_an_outage_even_with_other_connections_idle(proxy):
    """They are closed too, which Django refuses to do on an event loop."""
    alias = proxy.alias
    with side_connections.borrow(alias, 5) as first:
        first.ensure_connection()
        (second := side_connections.take(alias)).ensure_connection()
        side_connections.give_back(alias, second)
    proxy.loss.value = 1
    assert {type(outcome) for outcome in together(appends(proxy.store))} == {StoreUnavailable}


@SERVERS
def test_a_silent_server_fails_all_callers_in_two_timeouts_and_the_next_call_reconnects(
    proxy, batches
):
    """One timeout for the batch that is under way, and one for all who wait behind it."""
    store = proxy.make_store(timeout=0.3)
    assert together(appends(store)) == ONE_EACH
    batches.clear()
    proxy.silence(also_new=True)
    outcomes = together(appends(store, map(str, range(300))))
    assert ({type(outcome) for outcome in outcomes}, len(batches)) == ({StoreUnavailable}, 2)
    proxy.silence()
    assert together([store.alist_append(KEYS[0], 2)]) == [2]


@pytest.mark.backends("mariadb")
def test_calls_that_queue_for_a_thread_share_a_silent_servers_timeout(proxy, monkeypatch):
    store, sent, run = proxy.make_store(timeout=0.3), [], Database._run_alone
    store.get("k")
    monkeypatch.setattr(Database, "_run_alone", lambda *a: sent.append(1) or run(*a))
    proxy.silence(also_new=True)
    outcomes = together([store.aget("k") for _ in range(60)])
    proxy.silence()
    assert ({type(outcome) for outcome in outcomes}, len(sent) < 30) == ({StoreUnavailable}, True)


# One call of a batch goes wrong


@pytest.mark.backends("postgres", "mariadb")
def test_a_locked_row_holds_up_only_its_own_call(store, batches):
    store.list_append("locked", 1)
    answered = []

    async def main():
        locked = asyncio.ensure_future(store.alist_append("locked", 2))
        answered.extend(await asyncio.gather(*appends(store)))
        return await locked

    with ThreadPoolExecutor(1) as pool:
        with transaction.atomic(store.using):
            rows = models.Sequence.objects.using(store.using)
            rows.select_for_update().get(id=rows.get(prefix=store.key_prefix).id)
            sending = pool.submit(asyncio.run, main())
            assert wait_until(lambda: answered) == ONE_EACH and not sending.done()
        assert sending.result() == 2
    assert (batches[0], store.list_range("locked")) == (len(KEYS) + 1, [1, 2])
    assert_appended_once(store)


@pytest.mark.parametrize("refusal", [LeaseLost, StepRecorded])
def test_a_write_that_its_fence_refuses_disturbs_no_other(make_channel, store, batches, refusal):
    channel = make_channel()
    channel.on_message(lambda thread, message: None)
    turn = Admission(channel.setup, mention()).admit(lease_terms(channel.setup)).claim.turn
    fence, threads = Fence(turn.id, turn.owner, Step(uuid4().hex, "1")), store.storage.threads
    threads.save_state(fence, turn.conversation, new_state(turn.conversation, "1"))
    if refusal is LeaseLost:
        fence = Fence(turn.id, "an earlier owner")

    async def write():
        await asyncio.sleep(0)  # The others each start a task first.
        await run_on_loop(
            threads.save_state, fence, turn.conversation, new_state(turn.conversation, "2")
        )

    assert type(amid_others(store, write())) is refusal
    assert (batches[0], threads.state(turn.conversation).value) == (len(KEYS) + 1, "1")


@DATABASES
@pytest.mark.parametrize(
    "statement",
    [
        "INSERT INTO chat_state_finishedevent (id, prefix, expires_at) "
        "VALUES (%(id)s, '', 0), (%(id)s, '', 0)",
        "INSERT INTO chat_state_turnstep (id, turn_id, value) "
        "VALUES (%(id)s, 'no turn', '') RETURNING id",
    ],
    ids=["key conflict", "deferred foreign key"],
)
def test_a_write_that_the_database_refuses_disturbs_no_other(backend, store, batches, statement):
    database, params = store.storage.backend.database, {"id": uuid4().hex}

    def execute(connection):
        with connection.cursor() as cursor:
            cursor.execute(statement, params)

    async def write():
        await asyncio.sleep(0)  # The others each start a task first.
        if backend == "postgres":
            return await run_on_loop(database.execute, statement, params, writes=True)
        return await run_on_loop(database.run, execute, atomic=True)

    assert type(amid_others(store, write())) is IntegrityError
    assert batches[0] == len(KEYS) + 1


@pytest.mark.backends("redis")
def test_a_command_that_redis_refuses_disturbs_no_other(store, batches):
    client = store._client
    client.send("SET", f"{client.prefix}list:damaged", "no list")
    error = amid_others(store, store.alist_append("damaged", 1))
    assert (type(error), "WRONGTYPE" in str(error)) == (StoreUnavailable, True)
    assert batches[0] == len(KEYS) + 1


@pytest.mark.parametrize("size", [200_000, MAX_BYTES - 2])
def test_a_very_large_value_disturbs_no_other(store, size):
    assert amid_others(store, store.alist_append("large", "x" * size)) == 1
    assert together([store.alist_range("large")]) == [["x" * size]]


@pytest.mark.backends("mariadb")
def test_a_value_for_which_the_server_ends_the_connection_disturbs_no_other(store):
    """Escaped, it is larger than ``max_allowed_packet``."""
    error = amid_others(store, store.alist_append("large", "'" * (MAX_BYTES - 2)))
    assert (type(error), store.list_range("large")) == (StoreUnavailable, [])


@pytest.mark.parametrize("is_sent", [False, True])
def test_a_cancelled_caller_disturbs_no_other(store, batches, is_sent):
    async def cancelled():
        task = asyncio.current_task()

        def cancel():
            task.cancel() if batches or not is_sent else task.get_loop().call_soon(cancel)

        task.get_loop().call_soon(cancel)
        await store.alist_append("cancelled", 1)

    assert type(amid_others(store, cancelled())) is asyncio.CancelledError
    assert (batches[0], store.list_range("cancelled")) == (len(KEYS) + 1, [1])


# Loops and processes


def closed_by_asyncio_run(main):
    asyncio.run(main)


def closed_with_no_cancellation(main):
    with closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(main)


def close_in_flight(store, batches, close, name):
    async def main():
        sent = len(batches)
        tasks = [*map(asyncio.ensure_future, appends(store, [name + key for key in KEYS]))]
        while len(batches) == sent:  # noqa: ASYNC110
            await asyncio.sleep(0)
        assert not any(task.done() for task in tasks)

    close(main())


@SERVERS
@pytest.mark.parametrize("close", [closed_by_asyncio_run, closed_with_no_cancellation])
def test_a_loop_that_closes_with_calls_in_flight_leaks_nothing(backend, proxy, batches, close):
    store = proxy.store

    def is_all_closed():
        store.storage.turns.reconnect()
        return not proxy.open.value

    for number in range(pipeline().MAX_PIPELINES + 1):
        assert together(appends(store, [f"before {number}"])) == [1]
        close_in_flight(store, batches, close, str(number))
    assert together(appends(store)) == ONE_EACH
    gc.collect()
    wait_until(is_all_closed, 10)


def test_a_loop_that_asyncio_run_closes_first_makes_its_writes(store, batches):
    close_in_flight(store, batches, closed_by_asyncio_run, "")
    assert_appended_once(store)


@pytest.mark.backends("postgres", "mariadb")
def test_many_loops_at_once_share_a_few_connections(store, proxy, monkeypatch):
    barrier, proxy.delay.value = threading.Barrier(24), 0.002
    give_back = side_connections.give_back

    def give_back_late(*args):
        time.sleep(0.02)  # As when the thread is switched out here.
        give_back(*args)

    monkeypatch.setattr(side_connections, "give_back", give_back_late)
    # All that were ever opened are counted, so none may close for being idle.
    monkeypatch.setattr(f"{type(side_connections).__module__}.IDLE_LIFE", 600)

    def work(name):
        barrier.wait()
        keys = [f"{name}a", f"{name}b"]
        return [together(appends(proxy.store, keys)) for _ in range(4)]

    with ThreadPoolExecutor(24) as pool:
        assert [*pool.map(work, range(24))] == [[[n, n] for n in (1, 2, 3, 4)]] * 24
    assert proxy.opened.value <= MAX_CONNECTIONS + pipeline().MAX_PIPELINES


@SERVERS
def test_a_fork_with_a_batch_in_flight_disturbs_neither_process(store, proxy, children, batches):
    def in_child():
        outcomes = together(appends(proxy.store, ["a", "b"]))
        gc.collect()  # It must close none of the parent's connections.
        return outcomes

    async def main():
        assert await proxy.store.alist_append("connects", 1) == 1
        batches.clear()
        sending = asyncio.gather(*appends(proxy.store))
        while not batches:  # noqa: ASYNC110
            await asyncio.sleep(0)
        # The loop stands still meanwhile, so its batch cannot end.
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(lambda: children.fork(in_child).result()).result() == [1, 1]
        return await sending

    assert asyncio.run(main()) == ONE_EACH
    assert_appended_once(store, [*KEYS, "a", "b"])


@DATABASES
@pytest.mark.parametrize("count", [1, len(KEYS)])
def test_missing_tables_ask_for_a_migration(backend, tmp_path, count):
    empty = {
        "sqlite": {"NAME": str(tmp_path / "empty")},
        "postgres": {"OPTIONS": {"options": "-c search_path=empty"}},
        "mariadb": {"NAME": "mysql"},
    }
    with another_alias(backend, **empty[backend]) as alias:
        store = stores.DatabaseStore(using=alias)
        for calls in (appends(store, KEYS[:count]), map(store.aget, KEYS[:count])):
            for error in together(calls):
                assert type(error) is StoreUnavailable and "manage.py migrate" in str(error)


# Other deployments

SESSION = """SELECT pg_backend_pid(), (SELECT count(*) FROM pg_prepared_statements),
  ARRAY(SELECT name FROM pg_settings WHERE source = 'session'
    AND name NOT IN ('TimeZone', 'application_name', 'client_encoding'))"""


@pytest.fixture
def bouncer(backend):
    """The settings of a database behind PgBouncer, which has two sessions for all its clients."""
    with sites.need(PgBouncer)(connections[backend].settings_dict) as started:
        yield {"HOST": "127.0.0.1", "PORT": started.port}


def sessions_behind(bouncer):
    """For each: how many statements it has prepared, and which settings are changed."""
    with ExitStack() as stack:
        aliases = [stack.enter_context(another_alias("postgres", **bouncer)) for _ in range(2)]
        for alias in aliases:
            stack.enter_context(transaction.atomic(alias))
        sessions = {pid: tuple(rest) for alias in aliases for pid, *rest in query(alias, SESSION)}
    assert len(sessions) == 2
    return [*sessions.values()]


@POSTGRES
def test_crowds_through_pgbouncer_leave_no_setting_to_other_clients(
    make_channel, backend, bouncer, children, batches
):
    with another_alias(backend, **bouncer) as alias:
        store = stores.DatabaseStore(using=alias, key_prefix=uuid4().hex)

        def crowd(number, barrier):
            barrier.wait()
            run_crowd(make_channel, store)
            run_crowd(make_channel, store)
            return max(batches)

        assert min(children.race(3, crowd)) >= 10
    assert [settings for _, settings in sessions_behind(bouncer)] == [[], []]


@POSTGRES
@pytest.mark.timeout(30)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_new_connection_that_pgbouncer_has_no_session_for_times_out(backend, bouncer, is_async):
    """PgBouncer accepts the login, and then holds Django's SET TIME ZONE."""
    with ExitStack() as stack:
        *busy, alias = (
            stack.enter_context(another_alias(backend, **bouncer, TIME_ZONE=zone))
            for zone in (None, None, "Asia/Tokyo")
        )
        store = stores.DatabaseStore(using=alias, key_prefix=uuid4().hex, timeout=0.3)
        with ExitStack() as holding:
            for each in busy:
                holding.enter_context(transaction.atomic(each)), query(each, "SELECT 1")
            with pytest.raises(StoreUnavailable):
                asyncio.run(store.aget("k")) if is_async else store.get("k")
        assert store.get("k") is None


@POSTGRES
def test_with_prepare_off_a_crowd_prepares_and_sets_nothing(
    make_channel, backend, bouncer, batches, monkeypatch
):
    wrapper, statements = type(connections[backend]), []
    connect = wrapper.connect

    def note(execute, statement, *rest):
        statements.append(statement)
        return execute(statement, *rest)

    def connect_and_listen(self):
        self.execute_wrappers.insert(0, note)
        connect(self)

    with another_alias(backend, **bouncer) as alias, monkeypatch.context() as patch:
        patch.setattr(wrapper, "connect", connect_and_listen)
        store = stores.DatabaseStore(using=alias, key_prefix=uuid4().hex, prepare=False)
        run_crowd(make_channel, store)
    assert len(statements) > 100 and not batches
    assert not [s for s in statements if "set_config" in s or s.startswith(("SET", "PREPARE"))]
    assert sessions_behind(bouncer) == [(0, [])] * 2


@pytest.mark.backends("postgres", "redis")
def test_a_crowd_of_sync_handlers_under_gevent(make_channel, backend, store, children, tape):
    pytest.importorskip("gevent")
    env = sites.project(backend, store, tape, {"bot": ("inline", {"concurrency": "serial"})})
    site = sites.gunicorn(children, "tests.project.web:wsgi", env, "-k", "gevent")
    address = f'{site}sync?text=a&data={{"until":"go"}}&conversation='
    with ThreadPoolExecutor(len(KEYS)) as pool:
        answers = pool.map(sites.fetch, [address + key for key in KEYS])
        tape.wait_for("start", len(KEYS))
        tape.add("go")
        assert [*answers] == [(200, "handled")] * len(KEYS)
    assert [make_channel().thread(key).state() for key in KEYS] == [["a"]] * len(KEYS)


@pytest.mark.backends("eleven")
def test_a_custom_store_never_blocks_the_loop(make_channel, backend, tmp_path):
    loops = []

    class Custom(FileStore):
        def _run(self, *arguments):
            loops.append(running_loop())
            return FileStore.run.__wrapped__(self, *arguments)

    store = Custom(tmp_path / "custom.sqlite3")
    store.run = store._run  # Or the helper itself would be moved to a thread.
    run_crowd(make_channel, store, 4)
    others = [store.aget("k"), store.aconsume("k"), store.aenqueue("q", 1), store.asubscribe("c")]
    assert not [each for each in together(others + appends(store)) if isinstance(each, Exception)]
    assert set(loops) == {None}


def test_a_subclass_of_one_of_our_stores_never_blocks_the_loop(backend, store):
    class Custom(type(store)):
        def get(self, key, default=None):
            return super().get(key, default), running_loop()

    custom = Custom(**backends.store_setting(backend, store.key_prefix)["OPTIONS"])
    store.set("k", 1)
    assert together([custom.aget("k")]) == [(1, None)]
