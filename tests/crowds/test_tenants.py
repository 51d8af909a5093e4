import asyncio
import threading
import time
from collections import Counter
from contextlib import suppress
from io import StringIO
from queue import Queue

import pytest
from django.contrib import admin
from django.contrib.auth.models import User
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import connections

from chat_state import Retry
from chat_state.exceptions import LeaseLost
from chat_state.models import Overview
from chat_state.runtime.delivery import wakes
from chat_state.runtime.engine import claims, slots, transitions
from chat_state.runtime.engine.admission import Admission, UserCallable
from chat_state.runtime.upkeep import stopping, watcher
from chat_state.runtime.upkeep.status import read_status
from chat_state.testing import advance
from chat_state.testing.helpers import wait_until
from tests.support.events import burst, mention
from tests.support.processes import die


def of(tenant, number=0):
    key = f"{tenant}{number}"
    return mention(key, conversation=key, actor=key, data=tenant)


def by_data(event):
    return event.data


def strand(bot, event):
    """Stores a turn, as another process would, and wakes nobody."""
    admission = Admission(bot.setup, event)
    admission.answers[UserCallable.TENANT] = event.data
    admission.admit()


def claim(bot, key):
    """Claims a turn, as a worker that then dies would."""
    return claims.claim_next(bot.setup, bot.scope.conversation(key), "", lambda turn: True)


def claim_and_put_off(bot, key, pause):
    turn = claim(bot, key).turn

    def retry(read):
        return None, transitions.retry_later(read, bot.setup.rules, read.turn, ValueError(), pause)

    bot.setup.turns.transact(turn.conversation, retry, turn.id)
    return turn


def in_c(text, tenant="a"):
    return mention(text, conversation="c", data=tenant)


def wait_for_a_lease(bot):
    until = bot.store.now() + bot.setup.rules.lock_ttl
    wait_until(lambda: bot.store.now() > until)


@pytest.fixture
def busy(make_channel):
    """A tenant at its cap of 1, whose turn runs in another thread until the test calls ``end``."""
    threads, go = [], threading.Event()

    def make(**options):
        bot = make_channel(identify_tenant=by_data, max_running_per_tenant=1, **options)
        bot.ran, bot.end = [], go.set

        @bot.on_message
        def answer(thread, message):
            bot.ran.append((*burst(message), thread.attempt))
            assert message.text != "a0" or go.wait(60)

        threads.append(threading.Thread(target=bot.dispatch, args=[of("a")]))
        threads[-1].start()
        wait_until(lambda: bot.ran)
        return bot

    yield make
    go.set()
    for thread in threads:
        thread.join()


@pytest.mark.backends("postgres", "redis", "memory")
@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_no_backlog_delays_another_tenant(make_channel, settings, monkeypatch, is_elsewhere):
    settings.CHAT_STATE_THREADS = {"background": 2}
    monkeypatch.setattr(wakes, "_MAX_QUEUED", 10)
    monkeypatch.setattr(watcher, "_AT_ONCE", 10)
    bot = make_channel(delivery="background", identify_tenant=by_data)
    started, permits = [], Queue()
    bot.on_message(lambda thread, message: (started.append(message.data), permits.get(timeout=60)))
    try:
        for number in range(60):
            bot.dispatch(of("a", number))
        strand(bot, of("b")) if is_elsewhere else bot.dispatch(of("b"))
        wait_until(lambda: any(w.conversation.key == "b0" for w in wakes.wakes._queued.copy()))
        permits.put(None)
        wait_until(lambda: len(started) == 3)
        assert started == ["a", "a", "b"]
    finally:
        for _ in range(61):
            permits.put(None)
    wait_until(lambda: len(started) == 61)


@pytest.mark.backends("redis")
def test_the_backlog_of_a_removed_channel_is_left_alone(make_channel, store, monkeypatch):
    looks = []
    monkeypatch.setattr(watcher._Watch, "_look", lambda self: looks.append(self._setups))
    setups = [make_channel(delivery="background").setup]
    watch = watcher._Watch(store, lambda: setups)
    for _ in range(2):  # The second is as one that it has set itself, behind a backlog.
        watch.look_soon()
        wait_until(lambda: not watch._looks.load)
        setups = []
    assert len(looks) == 1


def test_turns_wait_for_the_cap_in_order_and_at_no_cost(busy):
    bot = busy(retry=Retry(attempts=1))
    assert [bot.dispatch(of("a", number)) for number in (1, 2, 3)] == ["queued"] * 3
    assert (bot.dispatch(of("b")), bot.resume()) == ("handled", 0)
    assert bot.setup.turns.due([bot.scope]) == []
    bot.end()
    wait_until(lambda: len(bot.ran) == 5 and not list(bot.setup.turns.busy(bot.scope)))
    assert bot.ran == [(text, 1) for text in ("a0", "b0", "a1", "a2", "a3")]
    assert bot.setup.turns.in_wait_queue(bot.scope.outage_queue(), 9) == []


@pytest.mark.backends("postgres", "redis")
def test_the_status_counts_them_by_tenant_and_calls_none_stalled(busy, rf):
    bot, said = busy(lock_ttl=2), StringIO()
    for number in (1, 2):
        bot.dispatch(of("a", number))
    advance(bot, 60)
    [status] = read_status().channels
    assert (status.waiting_for_cap, status.stalled_conversations) == ({"a": 2}, 0)
    call_command("chat_state_status", stdout=said)
    assert "2 of tenant 'a' wait for their cap" in said.getvalue()
    request = rf.get("/")
    request.user = User(is_staff=True, is_superuser=True)
    page = admin.site.get_model_admin(Overview).main_page(request).render()
    assert b"<td>a</td><td>the tenant&#x27;s cap</td><td>2</td>" in page.content


@pytest.mark.backends("postgres", "redis", "memory")
def test_a_stop_and_an_erasure_take_a_turn_out_of_the_line(busy):
    bot = busy()
    for number in (1, 2, 3):
        bot.dispatch(of("a", number))
    assert (bot.cancel("a1"), bot.erase_user("web:a2")["turns"]) == (1, 1)
    bot.end()
    wait_until(lambda: len(bot.ran) == 2 and not list(bot.setup.turns.busy(bot.scope)))
    assert bot.ran[1] == ("a3", 1)


@pytest.mark.backends("postgres", "redis", "memory")
def test_a_burst_that_has_waited_for_a_slot_is_one_turn(busy):
    bot = busy(delivery="background", concurrency="serial", debounce=0.05)
    bot.dispatch(of("a", 1))
    wait_until(lambda: read_status().channels[0].waiting_for_cap)
    bot.dispatch(mention("more", conversation="a1", actor="a1", data="a"))
    bot.end()
    wait_until(lambda: len(bot.ran) == 2)
    assert bot.ran[1] == ("a1", "more", 1)


@pytest.mark.backends("postgres", "redis", "memory")
def test_a_worker_that_loses_the_race_for_a_burst_frees_no_slot(busy):
    bot = busy()
    running = (read := bot.setup.turns.load(bot.scope.conversation("a0"))).front
    as_it_was, its_newest = running._replace(attempt=0), running._replace(id="0" * 40)
    slots.take(bot.setup, read, as_it_was, its_newest)
    assert bot.dispatch(of("a", 1)) == "queued"
    bot.end()
    wait_until(lambda: len(bot.ran) == 2 and not list(bot.setup.turns.busy(bot.scope)))


@pytest.mark.backends("sqlite", "postgres", "mariadb", "redis")
@pytest.mark.parametrize("is_committed", [False, True])
def test_a_claim_that_outlasts_its_slot_does_not_pass_the_cap(
    make_channel, monkeypatch, is_committed
):
    bot = make_channel(identify_tenant=by_data, max_running_per_tenant=1, lock_ttl=1)
    turns, stalled_until, go = bot.setup.turns, [], threading.Event()
    commit, running, counts = turns.commit, set(), []

    def stalling(snapshot, change):
        leases = [turn.lease_until for turn in change.saved if turn.status == "running"]
        if stalled_until or not leases:
            return commit(snapshot, change)
        answer = is_committed and commit(snapshot, change)
        stalled_until.append(bot.store.now() + 1)
        assert go.wait(60)
        return answer or commit(snapshot, change)

    def dispatch_slowly():
        with suppress(LeaseLost):
            bot.dispatch(of("a"))
        connections.close_all()

    @bot.on_message
    def answer(thread, message):
        running.add(message.text), counts.append(len(running))
        if message.text == "a1":
            go.set(), slow.join(60)
        running.remove(message.text)

    monkeypatch.setattr(turns, "commit", stalling)
    (slow := threading.Thread(target=dispatch_slowly)).start()
    wait_until(lambda: stalled_until and bot.store.now() > stalled_until[0])
    bot.dispatch(of("a", 1))
    wait_until(lambda: bot.resume() is not None and not turns.busy(bot.scope))
    assert counts == [1, 1]


@pytest.mark.backends("postgres", "redis", "memory")
def test_a_worker_that_comes_an_attempt_late_frees_no_slot(make_channel):
    bot = make_channel(identify_tenant=by_data, max_running_per_tenant=1, retry=Retry(attempts=1))
    bot.on_message(lambda thread, message: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        bot.dispatch(of("a"))
    [failed] = bot.setup.turns.failed(bot.scope)
    strand(bot, of("a", 1))
    read, other = (bot.setup.turns.load(bot.scope.conversation(key)) for key in ("a0", "a1"))
    bot.setup.turns.transact(
        failed.conversation, lambda now: (None, transitions.requeue(now, [failed], []))
    )
    for turn in (failed, failed._replace(attempt=0)):
        assert slots.take(bot.setup, read, turn, turn)
    assert not slots.take(bot.setup, other, other.front, other.front)


@pytest.mark.backends("postgres", "redis", "memory")
def test_a_timer_is_of_the_tenant_that_set_it(make_channel):
    bot, rang = make_channel(identify_tenant=by_data, max_running_per_tenant=1), []
    bot.on_timer("ring")(lambda thread, timer: rang.append(thread.attempt))

    @bot.on_message
    def answer(thread, message):
        if message.text == "a0":
            thread.schedule("ring", after=60)
        else:
            advance(bot, 61)
            assert (rang, read_status().channels[0].waiting_for_cap) == ([], {"a": 1})

    assert [bot.dispatch(of("a", number)) for number in (0, 1)] == ["handled"] * 2
    wait_until(lambda: rang == [1])


@pytest.mark.backends("sqlite", "postgres", "mariadb", "redis")
@pytest.mark.quick_for(["postgres"], ["redis"])
def test_the_cap_holds_across_processes(make_channel, children, tape):
    bot = make_channel(identify_tenant=by_data, max_running_per_tenant=2, delivery="background")

    @bot.on_message
    def answer(thread, message):
        tape.add("running", message.data, 1)
        time.sleep(0.02)
        tape.add("running", message.data, -1)

    def work(number, barrier):
        barrier.wait()
        for each in range(8):
            bot.dispatch(of("ab"[each % 2], f"{number}-{each}"))
        tape.wait_for("running", 48)
        wait_until(lambda: not wakes.wakes.load)

    children.race(3, work)
    now, most = Counter(), 0
    for tenant, change in tape.read("running"):
        now[tenant] += change
        most = max(most, now[tenant])
    assert (most <= 2, len(tape.read("running"))) == (True, 48)


@pytest.mark.backends("postgres", "redis")
def test_a_killed_turn_runs_again_before_those_that_wait(make_channel, children, tape):
    bot = make_channel(identify_tenant=by_data, max_running_per_tenant=1, lock_ttl=1)

    @bot.on_message
    def answer(thread, message):
        if (message.text, thread.attempt) == ("a0", 1):
            assert bot.dispatch(of("a", 1)) == "queued"
            die()
        tape.add("ran", message.text, thread.attempt)

    assert children.fork(lambda: bot.dispatch(of("a"))).was_killed()
    wait_until(lambda: bot.resume() is not None and len(tape.read("ran")) == 2)
    assert tape.read("ran") == [["a0", 2], ["a1", 1]]


@pytest.mark.backends("redis")
def test_a_turn_that_waits_behind_a_dead_one_wakes_it(make_channel):
    bot, ran = make_channel(identify_tenant=by_data, max_running_per_tenant=1, lock_ttl=1), []
    bot.on_message(lambda thread, message: ran.append(message.text))
    strand(bot, of("a")), claim(bot, "a0"), wait_for_a_lease(bot)
    assert bot.dispatch(of("a", 1)) == "queued"
    wait_until(lambda: not bot.setup.turns.busy(bot.scope))
    assert ran == ["a0", "a1"]


@pytest.mark.backends("redis")
def test_a_dead_turn_under_a_cap_has_no_message_dropped(make_channel):
    options = {"max_running_per_tenant": 2, "lock_ttl": 1, "concurrency": "drop"}
    bot = make_channel(identify_tenant=by_data, **options)
    bot.on_message(lambda thread, message: None)
    strand(bot, of("a")), claim(bot, "a0"), wait_for_a_lease(bot)
    again = mention("again", conversation="a0", actor="a0", data="a")
    assert [bot.dispatch(of("a", 1)), bot.dispatch(again)] == ["handled"] * 2


@pytest.mark.backends("redis")
def test_a_burst_that_lost_its_worker_needs_no_second_slot(make_channel):
    options = {"max_running_per_tenant": 2, "lock_ttl": 1, "concurrency": "serial"}
    bot = make_channel(identify_tenant=by_data, debounce=0.01, delivery="background", **options)
    bot.on_message(lambda thread, message: None)
    for event in (of("a"), mention("more", conversation="a0", actor="a0", data="a"), of("a", 1)):
        strand(bot, event)
    wait_until(lambda: isinstance(claim(bot, "a0"), claims.Claim))
    wait_for_a_lease(bot)
    assert [type(claim(bot, key)) for key in ("a0", "a1")] == [claims.Claim] * 2


@pytest.mark.backends("redis")
def test_a_slot_whose_claim_can_no_longer_commit_is_freed(make_channel):
    bot = make_channel(identify_tenant=by_data, max_running_per_tenant=1, lock_ttl=1)
    bot.on_message(lambda thread, message: None)
    strand(bot, of("a"))
    read = bot.setup.turns.load(bot.scope.conversation("a0"))
    assert slots.take(bot.setup, read, read.front, read.front)
    bot.setup.turns.mark_changed(read.conversation), wait_for_a_lease(bot)
    assert bot.dispatch(of("a", 1)) == "handled"


@pytest.mark.backends("redis")
@pytest.mark.parametrize("after_deploy", ["parallel", "serial"])
def test_a_dead_turn_that_is_not_next_keeps_no_slot(make_channel, after_deploy):
    options = {"identify_tenant": by_data, "max_running_per_tenant": 1, "lock_ttl": 1}
    bot, ran = make_channel(concurrency="parallel", **options), []
    bot.on_message(lambda thread, message: None)
    for text in ("first", "second", "dead"):
        strand(bot, in_c(text))
    claim_and_put_off(bot, "c", 60), claim_and_put_off(bot, "c", 60), claim(bot, "c")
    wait_for_a_lease(bot)
    bot = make_channel(concurrency=after_deploy, **options)
    bot.on_message(lambda thread, message: ran.append(message.text))
    advance(bot, 120)
    assert sorted(ran) == ["dead", "first", "second"]


@pytest.mark.backends("redis")
def test_a_slow_worker_gives_away_no_slot_that_was_taken_up_again(make_channel, monkeypatch):
    bot = make_channel(identify_tenant=by_data, max_running_per_tenant=1)
    bot.on_message(lambda thread, message: None)
    strand(bot, of("a")), strand(bot, of("a", 1))
    turn, storage = claim_and_put_off(bot, "a0", 60), bot.store.storage.slots
    swap = storage.swap

    def after_a_stop_that_died(*given):
        monkeypatch.setattr(storage, "swap", swap)
        stopping._take(bot.setup, turn)
        wait_until(lambda: isinstance(claim(bot, "a0"), claims.Claim))
        return swap(*given)

    monkeypatch.setattr(stopping, "_LEASE", 0.1)
    monkeypatch.setattr(storage, "swap", after_a_stop_that_died)
    assert isinstance(claim(bot, "a1"), claims.Parked)


@pytest.mark.backends("redis")
def test_a_burst_is_of_one_tenant(make_channel):
    options = {"debounce": 0.01, "delivery": "background", "concurrency": "serial"}
    bot = make_channel(identify_tenant=by_data, max_running_per_tenant=1, **options)
    bot.on_message(lambda thread, message: None)
    strand(bot, in_c("1", "a")), strand(bot, in_c("2", "b"))
    wait_until(lambda: isinstance(claim(bot, "c"), claims.Claim))
    turns = bot.setup.turns.unfinished(bot.scope.conversation("c"))
    assert [(turn.tenant, turn.status) for turn in turns] == [("a", "running"), ("b", "waiting")]


@pytest.mark.backends("memory")
def test_a_message_interrupts_no_turn_of_another_tenant(make_channel, gate):
    bot, ran = make_channel(concurrency="interrupt", identify_tenant=by_data), []

    @bot.on_message
    def answer(thread, message):
        if not ran:
            ran.append("began"), gate.wait()
        ran.append((thread.tenant, len(message.earlier)))

    with gate.holding(bot, in_c("1", "a")):
        bot.dispatch(in_c("2", "b"))
    assert ran == ["began", ("a", 0), ("b", 0)]


@pytest.mark.backends("memory")
def test_a_deploy_that_removes_the_cap_runs_the_line(busy, make_channel):
    busy().dispatch(of("a", 1))
    bot, ran = make_channel(), []
    bot.on_message(lambda thread, message: ran.append(message.text))
    assert (bot.resume(), ran) == (1, ["a1"])


@pytest.mark.backends("memory")
@pytest.mark.parametrize("option", [{"identify_tenant": "acme"}, {"max_running_per_tenant": 0}])
def test_a_wrong_option_is_named(make_channel, option):
    with pytest.raises(ImproperlyConfigured, match=next(iter(option))):
        make_channel(**option)


@pytest.mark.backends("redis")
def test_async_turns_that_have_waited_for_the_cap_hold_no_thread(make_channel, settings):
    settings.CHAT_STATE_THREADS = {"background": 1}
    bot = make_channel(identify_tenant=by_data, max_running_per_tenant=3)
    running, may_end = set(), set()

    @bot.on_message
    async def answer(thread, message):
        running.add(message.id)
        await asyncio.to_thread(wait_until, lambda: len(running) == 6 or message.id in may_end)

    async def crowd():
        first = asyncio.gather(*(bot.adispatch(of("a", number)) for number in range(3)))
        await asyncio.to_thread(wait_until, lambda: len(running) == 3)
        assert [await bot.adispatch(of("a", number)) for number in (3, 4, 5)] == ["queued"] * 3
        may_end.update(running)
        await first

    asyncio.run(crowd())
    wait_until(lambda: len(running) == 6 and not bot.setup.turns.busy(bot.scope))
    assert not bot.failed()


@pytest.mark.backends("sqlite", "postgres", "redis")
def test_a_tenants_crowd_does_not_race_for_its_slots(make_channel, monkeypatch):
    bot = make_channel(identify_tenant=by_data, max_running_per_tenant=40)
    storage, swaps, running, counts = bot.store.storage.slots, [], set(), []
    swap = storage.swap
    monkeypatch.setattr(storage, "swap", lambda *given: swaps.append(1) or swap(*given))

    async def crowd():
        is_full = asyncio.Event()

        @bot.on_message
        async def answer(thread, message):
            running.add(message.id), counts.append(len(running))
            if len(running) == 40:
                is_full.set()
            await is_full.wait()
            running.remove(message.id)

        await asyncio.gather(*(bot.adispatch(of("a", number)) for number in range(60)))

    asyncio.run(crowd())
    wait_until(lambda: not bot.setup.turns.busy(bot.scope))
    assert (len(counts), max(counts)) == (60, 40) and len(swaps) <= 60
