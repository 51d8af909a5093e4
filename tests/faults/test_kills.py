"""SIGKILL and SIGSTOP at chosen points of a turn."""

import asyncio
import os
import signal
import time
from contextlib import suppress

import pytest
from django.dispatch import receiver

from chat_state import TranscriptsConfig, signals
from chat_state.exceptions import LeaseLost
from chat_state.testing.helpers import outlast, wait_until
from tests.support.backends import DURABLE, SHARED
from tests.support.events import click, mention, texts
from tests.support.processes import die, freeze

pytestmark = pytest.mark.backends(*SHARED)
# Long enough that a healthy worker on a busy machine keeps it.
LEASE = 1.0


def die_at_commit(store, condition, *, after):
    turns = store.storage.turns
    commit = turns.commit

    def deadly(snapshot, change):
        if condition(change):
            if after:
                commit(snapshot, change)
            die()
        return commit(snapshot, change)

    turns.commit = deadly
    if (open_ := getattr(turns, "open", None)) and after:
        turns.open = lambda *args, **options: (open_(*args, **options), die())


@pytest.mark.parametrize("step", ["recorded", "claimed", "mid-handler", "before the finish"])
def test_a_killed_turn_runs_again_in_order_and_repeats_nothing(make_channel, children, tape, step):
    options = {"concurrency": "serial", "transcripts": TranscriptsConfig()}
    parent = os.getpid()

    def answer(thread, message):
        thread.once("effect", lambda: tape.add("effect", message.text))
        thread.transcript.append(f"re: {message.text}")
        tape.add("token", message.text, thread.callback("more", None))
        if step == "mid-handler" and os.getpid() != parent:
            die()
        thread.transcript.append("done")

    def victim():
        delivery = "celery" if step == "recorded" else "inline"
        channel = make_channel(lock_ttl=LEASE, delivery=delivery, **options)
        channel.on_message(answer)
        if step in ("recorded", "claimed"):
            die_at_commit(channel.store, lambda change: change.added, after=True)
        die_at_commit(channel.store, lambda change: change.removed, after=False)
        channel.dispatch(mention("a"))

    assert children.fork(victim).was_killed()
    channel = make_channel(**options)
    channel.on_message(answer)
    channel.dispatch(mention("b"))
    wait_until(lambda: channel.resume() >= 0 and ["b"] in tape.read("effect"))
    assert tape.read("effect") == [["a"], ["b"]]
    assert len({token for text, token in tape.read("token") if text == "a"}) == 1
    assert len(channel.export_user("web:U1")["actions"]) == 2
    assert texts(channel.transcripts.list("web:U1")) == ["a", "re: a", "done", "b", "re: b", "done"]


@pytest.mark.parametrize("mode", ["parallel", "serial", "drop"])
@pytest.mark.backends("sqlite", "redis")
def test_the_next_event_picks_up_a_dead_workers_turn(make_channel, children, store, mode):
    def crash(conversation):
        channel = make_channel(concurrency=mode, lock_ttl=0.2)
        channel.on_message(lambda thread, message: die())
        channel.dispatch(mention("a", conversation=conversation))

    assert all(children.fork(lambda c=c: crash(c)).was_killed() for c in "cd")
    outlast(store, 0.2)
    channel, ran = make_channel(concurrency=mode), []
    channel.on_message(lambda thread, message: ran.append((message.text, thread.attempt)))
    assert channel.dispatch(mention("a", conversation="d")) == "duplicate"
    assert channel.dispatch(mention("b")) == "handled"
    expected = [("a", 2), ("b", 1)]
    assert ran == [("a", 2), *(reversed(expected) if mode == "parallel" else expected)]


def test_a_decision_survives_a_kill_before_its_handler(make_channel, children, tape):
    channel = make_channel(lock_ttl=LEASE)
    channel.on_action("refund")(lambda thread, action: tape.add("ran", action.choice))
    tokens = channel.thread("c").approval("refund", 1, choices=["yes", "no"], allowed=["U1"])

    def victim():
        signals.turn_started.connect(lambda **kwargs: die(), weak=False)
        channel.dispatch(click(tokens["yes"]))

    assert children.fork(victim).was_killed()
    assert channel.dispatch(click(tokens["no"])) == "already_decided"
    wait_until(lambda: channel.resume() or tape.read("ran"))
    assert tape.read("ran") == [["yes"]]


def test_a_dead_worker_is_logged_as_a_warning_and_a_stop_is_not(make_channel, children, caplog):
    channel = make_channel(concurrency="serial", lock_ttl=LEASE)

    @channel.on_message
    def answer(thread, message):
        if message.text == "stop":
            channel.cancel("c"), thread.set_state("late")
        elif thread.attempt == 1:
            die()

    with suppress(LeaseLost):
        channel.dispatch(mention("stop"))
    assert (channel.thread("c").state(), caplog.messages) == (None, [])
    assert children.fork(lambda: channel.dispatch(mention("crash"))).was_killed()
    wait_until(channel.resume)
    [record] = caplog.records
    assert record.levelname == "WARNING" and record.message.endswith("Workers lost so far: 1")


@pytest.mark.parametrize("taken_over", [True, False])
def test_a_worker_frozen_past_its_lease_writes_nothing(make_channel, children, tape, taken_over):
    channel = make_channel(concurrency="serial", lock_ttl=LEASE, transcripts=TranscriptsConfig())

    @channel.on_message
    def answer(thread, message):
        if thread.attempt > 1:
            return thread.set_state("successor")
        tape.add("frozen")
        freeze()
        for write in (
            lambda: thread.set_state("stale"),
            lambda: thread.set_state(None),
            lambda: thread.update_state(lambda state: "stale"),
            thread.subscribe,
            thread.unsubscribe,
            lambda: thread.transcript.append("stale"),
            lambda: thread.callback("stale", None),
            lambda: thread.once("stale", lambda: tape.add("stale")),
        ):
            with pytest.raises(LeaseLost):
                write()
        return None

    def victim():
        receiver(signals.lease_lost, weak=False)(lambda **kwargs: tape.add("lost"))
        channel.dispatch(mention())

    frozen = children.fork(victim)
    tape.wait_for("frozen")
    outlast(channel.store, LEASE * 1.4)
    assert not taken_over or channel.resume() == 1
    frozen.signal(signal.SIGCONT)
    frozen.result()
    thread = channel.thread("c")
    assert (thread.state(), thread.is_subscribed()) == ("successor" if taken_over else None, False)
    assert texts(channel.transcripts.list("web:U1")) == ["hi"]
    assert channel.export_user("web:U1")["actions"] == tape.read("stale") == []
    assert (len(tape.read("lost")), channel.resume()) == (1, not taken_over)


@pytest.mark.backends(*DURABLE)
def test_a_handler_that_blocks_its_loop_for_three_leases_keeps_its_turn(
    make_channel, children, tape
):
    channel = make_channel(concurrency="serial", lock_ttl=LEASE)

    @channel.on_message
    async def answer(thread, message):
        tape.add("start", message.text)
        if message.text == "long":
            time.sleep(3 * LEASE)  # noqa: ASYNC251
        await thread.aset_state(message.text)
        tape.add("end", message.text)

    holder = children.fork(lambda: asyncio.run(channel.adispatch(mention("long"))))
    tape.wait_for("start")
    channel.dispatch(mention("next"))
    wait_until(lambda: channel.resume() >= 0 and len(tape.read("end")) == 2)
    assert holder.result() == "handled"
    assert tape.read() == [["start", "long"], ["end", "long"], ["start", "next"], ["end", "next"]]


@pytest.mark.backends(*DURABLE)
def test_a_turn_that_kills_three_workers_fails_and_the_rest_go_on(make_channel, children, store):
    def make(**options):
        channel = make_channel(concurrency="serial", **options)

        @channel.on_message
        def answer(thread, message):
            if message.text == "poison" and thread.attempt <= 3:
                die()
            thread.set_state(message.text)

        return channel

    for _ in range(3):
        assert children.fork(lambda: make(lock_ttl=0.1).dispatch(mention("poison"))).was_killed()
        outlast(store, 0.1)
    channel = make()
    assert [channel.dispatch(mention(text)) for text in ("next", "poison")] == [
        "handled",
        "duplicate",
    ]
    [failed] = channel.failed()
    assert (failed.attempt, "died" in failed.error) == (3, True)
    assert channel.retry(failed.turn_id)
    assert channel.thread("c").state() == "poison"


@pytest.mark.backends("postgres", "mariadb", "redis", "sqlite")
@pytest.mark.parametrize("skew", [3600, -3600])
def test_a_worker_whose_clock_is_an_hour_off(make_channel, children, gate, skew):
    channel = make_channel(concurrency="serial", transcripts=TranscriptsConfig(retention=600))
    channel.on_message(lambda thread, message: message.text != "slow" or gate.wait())
    store, real, real_ns = channel.store, time.time, time.time_ns

    def skewed(work):
        time.time, time.time_ns = lambda: real() + skew, lambda: real_ns() + skew * 10**9
        return work()

    def write():
        store.set("live", 1, 600)
        store.set("brief", 1, 0.05)
        return channel.dispatch(mention("early"))

    def rival(tape_ready):
        wait_until(tape_ready)
        store.cleanup_expired()
        outcomes = [channel.dispatch(mention(text)) for text in ("early", "b")]
        return outcomes, channel.resume(), store.get("live"), store.get("brief")

    assert children.fork(lambda: skewed(write)).result() == "handled"
    outlast(store)
    other = children.fork(lambda: skewed(lambda: rival(lambda: store.get("go"))))
    with gate.holding(channel, mention("slow")):
        store.set("go", True)
        assert other.result() == (["duplicate", "queued"], 0, 1, None)
    assert texts(channel.transcripts.list("web:U1")) == ["early", "slow", "b"]
