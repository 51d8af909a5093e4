import threading
from datetime import UTC, datetime, timedelta

import pytest

from chat_state import Retry
from chat_state.exceptions import InvalidValue
from chat_state.runtime.engine import recovery
from chat_state.testing import aadvance, advance, time_travel
from chat_state.testing.helpers import outlast
from tests.support.events import mention

MEMORY = pytest.mark.backends("memory")


@pytest.fixture
def make(make_bot, ran):
    """Each attempt of a message's turn runs the next of ``attempts``, and all but the last fail."""

    def make(*attempts, **options):
        bot = make_bot(retry=Retry(delay=10), **options)
        bot.on_timer("ring")(lambda thread, timer: ran.append(timer.data))

        @bot.on_message
        def answer(thread, message):
            if message.text != "hi":
                ran.append(message.text)
                return
            attempts[thread.attempt - 1](thread)
            if thread.attempt < len(attempts):
                raise OSError

        return bot

    return make


def ring(data="rang", **when):
    return lambda thread: thread.schedule("ring", data, **when or {"after": 1000})


def remove(thread):
    thread.unschedule("ring")


def nothing(thread):
    pass


def boom(thread):
    raise OSError


def both(first, second):
    return lambda thread: (first(thread), second(thread))


@pytest.mark.parametrize("mode", ["serial", "parallel", "drop", "interrupt"])
def test_a_timer_fires_once_never_early_and_is_in_nobodys_way(make, ran, mode):
    bot = make(ring(), concurrency=mode, max_pending=1)
    bot.dispatch(mention()), bot.dispatch(mention("a")), bot.dispatch(mention("b"))
    assert (ran, advance(bot, 900), advance(bot, 100), advance(bot, 5000)) == (
        ["a", "b", "rang"],
        0,
        1,
        0,
    )
    assert list(bot.store.storage.turns.busy(bot.scope)) == []


@MEMORY
@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_advance_waits_for_background_workers(make_channel, ran, monkeypatch, mode):
    bot, began = make_channel(concurrency=mode, delivery="background"), threading.Event()
    may_end, sleep, resume = (
        threading.Semaphore(0),
        time_travel.sleep_unless_cancelled,
        recovery.resume,
    )

    def once_waited_for():
        while may_end.acquire(blocking=False):
            pass
        began.set()
        assert may_end.acquire(timeout=10)

    @bot.on_message
    def set_timers(thread, message):
        once_waited_for()
        thread.schedule("ring", "rang", after=500, key="a")
        thread.schedule("ring", "too early", after=520, key="b")

    bot.on_timer("ring")(lambda thread, timer: (once_waited_for(), ran.append(timer.data)))

    def resume_after_a_worker(setup):
        began.clear()
        if setup.turns.due([setup.scope]):
            recovery.resume_by_delivery(setup)
            assert began.wait(60)
        return resume(setup)

    monkeypatch.setattr(recovery, "resume", resume_after_a_worker)
    monkeypatch.setattr(
        time_travel, "sleep_unless_cancelled", lambda s: (may_end.release(), sleep(s))
    )
    bot.dispatch(mention())
    assert began.wait(60)
    assert (advance(bot, 510), ran) == (1, ["rang"])


def test_it_is_a_turn_of_the_same_conversation_and_user(make, ran):
    bot = make(
        lambda t: t.schedule("bell", {"n": 1}, at=datetime.now(UTC) + timedelta(days=9), key=7)
    )
    bot.on_timer("bell")(
        lambda thread, timer: ran.append((thread.conversation, thread.user_id, timer))
    )
    bot.dispatch(mention())
    assert (advance(bot, timedelta(days=8)), advance(bot, timedelta(days=1))) == (0, 1)
    [(conversation, user, timer)] = ran
    assert (conversation, user, timer.name, timer.data, timer.key) == (
        "c",
        "web:U1",
        "bell",
        {"n": 1},
        "7",
    )


def test_the_same_name_and_key_replace_and_unschedule_removes(make, ran):
    bot = make()
    thread = bot.thread("c")
    for data, after, key in [
        ("old", 100, None),
        ("new", 400, None),
        ("a", 300, "a"),
        ("b", 200, "b"),
    ]:
        thread.schedule("ring", data, after=after, key=key)
    thread.unschedule("ring", "b"), thread.unschedule("never set")
    assert (advance(bot, 1000), ran) == (2, ["a", "new"])


def test_a_timer_may_schedule_itself(make, ran):
    bot = make()

    @bot.on_timer("tick")
    def tick(thread, timer):
        ran.append(timer.data)
        thread.schedule("tick", timer.data + 1, after=100)

    bot.thread("c").schedule("tick", 1, after=100)
    assert (advance(bot, 350), ran) == (3, [1, 2, 3])


@pytest.mark.parametrize(
    ("attempts", "expected"),
    [
        ([ring(), ring()], ["rang"]),
        ([ring(after=1), ring(after=1)], ["rang"]),
        ([ring("first"), ring("second")], ["second"]),
        ([ring(), lambda thread: None], []),
        ([ring(), lambda thread: None, ring()], ["rang"]),
        ([lambda thread: thread.once("step", lambda: ring()(thread))] * 2, ["rang"]),
        ([lambda thread: (ring()(thread), thread.unschedule("ring"))] * 2, []),
        ([lambda thread: (thread.unschedule("ring"), ring()(thread))] * 2, ["rang"]),
        ([both(ring(), remove), ring()], ["rang"]),
        ([both(ring(), remove), ring("other")], ["other"]),
        ([both(ring(), ring("abandoned")), ring()], ["rang"]),
        ([both(ring(), remove), ring("other"), both(ring("other"), remove)], []),
        ([lambda thread: thread.once("step", lambda: both(ring(), boom)(thread)), nothing], []),
    ],
)
def test_a_rerun_leaves_the_timers_of_a_clean_run(make, ran, attempts, expected):
    bot = make(*attempts)
    bot.dispatch(mention())
    advance(bot, 5000)
    assert (ran, bot.failed()) == (expected, [])


@pytest.mark.parametrize("mode", ["serial", "parallel"])
@pytest.mark.parametrize("abandoned", [ring("abandoned"), remove, both(remove, ring("abandoned"))])
def test_a_timer_that_only_a_failed_attempt_changed_is_back_at_its_time(make, ran, abandoned, mode):
    bot = make(abandoned, nothing, concurrency=mode)
    bot.thread("c", user_id="web:U1").schedule("ring", "first", after=500)
    bot.dispatch(mention())
    assert (advance(bot, 495), ran) == (1, [])
    assert (advance(bot, 6), advance(bot, 5000), ran) == (1, 0, ["first"])
    assert bot.export_user("web:U1")["turns"] == []


@pytest.fixture
def failed_turn(make_bot, ran):
    """U1's turn has run ``abandoned`` and failed. Its retry runs ``rerun``."""

    def fail(abandoned, rerun=nothing, **options):
        bot = make_bot(retry=Retry(attempts=1), **options)
        bot.on_timer("ring")(lambda thread, timer: ran.append(timer.data))

        @bot.on_message
        def answer(thread, message):
            if message.text != "hi":
                {"set": ring(message.actor), "remove": remove}[message.text](thread)
            else:
                (both(abandoned, boom) if thread.attempt == 1 else rerun)(thread)

        bot.dispatch(mention("set", id="0", actor="U2")), bot.dispatch(mention())
        return bot

    return fail


@pytest.mark.parametrize("abandoned", [ring("abandoned"), remove])
@pytest.mark.parametrize("reruns_it", [False, True])
@pytest.mark.parametrize(("later", "expected"), [("set", ["U3"]), ("remove", [])])
def test_what_a_later_turn_has_written_is_left_alone(
    failed_turn, ran, abandoned, reruns_it, later, expected
):
    bot = failed_turn(abandoned, abandoned if reruns_it else nothing)
    bot.dispatch(mention(later, actor="U3"))
    assert (bot.retry_failed(), bot.failed()) == (1, [])
    advance(bot, 5000)
    assert ran == expected


def test_an_erased_users_timer_does_not_come_back(failed_turn, ran):
    bot = failed_turn(ring("abandoned"))
    assert "abandoned" not in str(bot.export_user("web:U2"))
    bot.erase_user("web:U2")
    assert (bot.retry_failed(), advance(bot, 5000), ran) == (1, 0, [])


@pytest.mark.parametrize("ending", ["discard", "erase_conversation", "erase_user", "expiry"])
def test_a_backup_ends_with_its_turn(failed_turn, store, ending):
    bot = failed_turn(remove, failed_retention=0.05 if ending == "expiry" else None)
    if ending == "expiry":
        outlast(store, 0.05), store.cleanup_expired()
    else:
        [failed] = bot.failed()
        getattr(bot, ending)({"discard": failed.turn_id, "erase_user": "web:U1"}.get(ending, "c"))
    assert list(store.storage.turns.of_user(bot.scope.user_ref("web:U2"))) == []


def test_a_timer_that_fails_is_retried_and_then_kept_for_an_operator(make):
    bot = make()
    bot.on_timer("bad")(lambda thread, timer: 1 / 0)
    bot.thread("c").schedule("bad", "data", after=100)
    advance(bot, 5000)
    [failed] = bot.failed()
    assert (failed.attempt, failed.event.data) == (Retry().attempts, "data")


def test_it_is_exported_and_erased_with_its_user(make, ran):
    bot = make(ring("private"))
    bot.dispatch(mention())
    assert "private" in str(bot.export_user("web:U1")["turns"])
    bot.erase_user("web:U1")
    assert (advance(bot, 5000), ran) == (0, [])


def test_a_sweep_leaves_it(make, ran):
    bot = make(ring())
    bot.dispatch(mention())
    bot.store.cleanup_expired()
    assert advance(bot, 1000) == 1


@pytest.mark.asyncio
async def test_the_async_twins(make, ran):
    bot = make()
    thread = bot.thread("c")
    await thread.aschedule("ring", 1, after=100)
    await thread.aschedule("ring", 2, after=100, key="gone")
    await thread.aunschedule("ring", "gone")
    assert (await aadvance(bot, 100), ran) == (1, [1])


@MEMORY
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "either after= or at="),
        ({"after": 1, "at": datetime.now(UTC)}, "either after= or at="),
        ({"at": datetime(2030, 1, 1)}, "time zone"),
        ({"after": -1}, "after"),
        ({"after": 1, "data": object()}, "object"),
    ],
)
def test_bad_arguments_are_named(make, arguments, cause):
    with pytest.raises(InvalidValue, match=cause):
        make().thread("c").schedule("ring", **arguments)
