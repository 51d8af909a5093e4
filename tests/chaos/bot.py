"""The bot of the chaos run. Whatever strikes it, each conversation must end in one way."""

import asyncio
import os
import time
from contextlib import contextmanager

from asgiref.sync import sync_to_async

from chat_state import Channel, Retry, StoreConfig, TranscriptsConfig
from chat_state.contrib.pages.outlet import PageOutlet
from chat_state.exceptions import LeaseLost, RetryLater, StoreUnavailable
from chat_state.runtime import registry
from chat_state.stores.ids import digest
from tests.reruns.flaky import Rows
from tests.support.processes import die, freeze

TENANTS, CAP = 4, 3


class Overloaded(Exception):
    pass


def advance(state, **changes):
    state = {"messages": 0, "order": "", "paid": 0, "reminded": 0} | (state or {})
    return state | {key: change(state[key]) for key, change in changes.items()}


def tenant_of(event):
    return int(event.conversation[1:]) % TENANTS


async def think(tenant):
    await asyncio.sleep(0)


def make_bot(store, tape, delivery, lease, crowd=False):
    """``store`` may be a memory store, whose rows are then lines on the tape.

    With ``crowd``, tenants have a cap, and an async handler streams a model's answer to a page.
    """
    config = StoreConfig(
        adapter=store,
        concurrency="serial",
        transcripts=TranscriptsConfig(),
        retry=Retry(attempts=10, delay=0.05, max_delay=1),
        lock_ttl=lease,
        dedup_ttl=3600,
        debounce=None if delivery == "inline" else 0.02,
        max_running_per_tenant=CAP if crowd else None,
    )
    registry.channels.pop("chaos", None)
    bot = Channel("chaos", store=config, delivery=delivery, identify_tenant=tenant_of)
    if crowd:
        bot.add_outlet("c", PageOutlet)

    @contextmanager
    def watched():
        tape.add("handlers", os.getpid(), 1)
        try:
            yield
        finally:
            tape.add("handlers", os.getpid(), -1)

    def note_lease(thread):
        if crowd:
            tape.add("leased", tenant_of(thread), thread.turn_id, thread.attempt)

    def prove_lease(thread):
        """A new step is recorded only under a live lease, and one that has ended never returns."""
        if crowd:
            tape.add("proving", tenant_of(thread), thread.turn_id, thread.attempt)
            thread.once(f"lease {thread.attempt}", lambda: None)
            tape.add("proved", tenant_of(thread), thread.turn_id, thread.attempt)

    def add_row(thread, name):
        row = f"{thread.conversation}/{name}"
        if store.storage.turns.using:
            thread.once(f"row {name}", lambda: Rows(store).add(row), atomic=True)
        elif not store.durable:
            tape.add("row", row)

    def post(thread, message):
        run = (f"{thread.conversation}/{message.text}", thread.attempt, os.getpid())

        def effect():
            tape.add("effect", *run)
            strike(message, "before the record")

        try:
            thread.once(f"post {message.text}", effect)
        except (LeaseLost, StoreUnavailable):
            tape.add("lease lost", *run)
            raise
        tape.add("recorded", *run)

    def strike(message, moment):
        """The fault that was planned for this message, on the first attempt that gets here."""
        fault, when = message.data["fault"] or (None, None)
        if when != moment or (struck := tape.path.with_name(f"struck {message.id}")).exists():
            return
        tape.add(fault, os.getpid())
        struck.touch()
        if fault == "raise":
            raise Overloaded
        die() if fault == "kill" else freeze()

    def count(thread, text):
        run, seen = (thread.conversation, thread.turn_id, thread.attempt), []

        def counted(state):
            seen.append(state)
            return advance(state, messages=lambda n: n + 1, order=lambda o: digest(o, text))

        tape.add("writing", *run)
        thread.update_state(counted)
        if seen:  # Or it was replayed. Even a first attempt, if it begins late, finds steps.
            tape.add("wrote", *run)

    def answer_one(thread, message):
        text = message.text
        strike(message, "at the start")
        count(thread, text)
        strike(message, "after the state")
        add_row(thread, text)
        post(thread, message)
        if not crowd:
            thread.transcript.append(f"re {text}")
        if message.data["timer"]:
            thread.schedule("remind", text, after=0.1, key=text)
        if message.data["approval"]:
            tokens = thread.approval("pay", text, choices=["approve", "deny"])
            tape.add("tokens", thread.conversation, text, tokens)
        strike(message, "at the end")

    def begin(thread, message):
        tape.add("start", thread.conversation, thread.turn_id, thread.attempt, time.monotonic())
        tape.add("burst", len(message.earlier))
        return (*message.earlier, message)

    @watched()
    def answer(thread, message):
        for each in begin(thread, message):
            answer_one(thread, each)

    async def model(message):
        yield "re "
        if tape.path.with_name("outage").exists():
            tape.add("outage")
            raise RetryLater
        await think(tenant_of(message))
        yield message.text

    async def stream(thread, message):
        with watched():
            note_lease(thread)
            tape.add("place", tenant_of(message), 1)
            try:
                for each in begin(thread, message):
                    await sync_to_async(answer_one)(thread, each)
                    await thread.areply(model(each))
                await sync_to_async(prove_lease)(thread)
            finally:
                tape.add("place", tenant_of(message), -1)

    bot.on_message(stream if crowd else answer)

    @bot.on_timer("remind")
    @watched()
    def remind(thread, timer):
        note_lease(thread)
        tape.add("rang", timer.data)
        thread.update_state(lambda state: advance(state, reminded=lambda n: n + 1))
        add_row(thread, f"reminded {timer.data}")
        prove_lease(thread)

    @bot.on_action("pay")
    @watched()
    def pay(thread, action):
        note_lease(thread)
        tape.add("decided", action.data, action.choice, action.click.id)
        thread.update_state(lambda state: advance(state, paid=lambda n: n + 1))
        add_row(thread, f"paid {action.data}")
        prove_lease(thread)

    return bot
