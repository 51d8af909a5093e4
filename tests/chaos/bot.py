"""The bot of the chaos run. Whatever strikes it, each conversation must end in one way."""

import os
import time
from contextlib import contextmanager

from chat_state import Channel, Retry, StoreConfig, TranscriptsConfig
from chat_state.exceptions import LeaseLost, StoreUnavailable
from chat_state.runtime import registry
from chat_state.stores.ids import digest
from tests.reruns.flaky import Rows
from tests.support.processes import die, freeze


class Overloaded(Exception):
    pass


def advance(state, **changes):
    state = {"messages": 0, "order": "", "paid": 0, "reminded": 0} | (state or {})
    return state | {key: change(state[key]) for key, change in changes.items()}


def make_bot(store, tape, delivery, lease):
    """``store`` may be a memory store, whose rows are then lines on the tape."""
    config = StoreConfig(
        adapter=store,
        concurrency="serial",
        transcripts=TranscriptsConfig(),
        retry=Retry(attempts=10, delay=0.05),
        lock_ttl=lease,
        dedup_ttl=3600,
        debounce=None if delivery == "inline" else 0.02,
    )
    registry.channels.pop("chaos", None)
    bot = Channel("chaos", store=config, delivery=delivery)

    @contextmanager
    def watched():
        tape.add("handlers", os.getpid(), 1)
        try:
            yield
        finally:
            tape.add("handlers", os.getpid(), -1)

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
        thread.transcript.append(f"re {text}")
        if message.data["timer"]:
            thread.schedule("remind", text, after=0.1, key=text)
        if message.data["approval"]:
            tokens = thread.approval("pay", text, choices=["approve", "deny"])
            tape.add("tokens", thread.conversation, text, tokens)
        strike(message, "at the end")

    @bot.on_message
    @watched()
    def answer(thread, message):
        tape.add("start", thread.conversation, thread.turn_id, thread.attempt, time.monotonic())
        tape.add("burst", len(message.earlier))
        for each in (*message.earlier, message):
            answer_one(thread, each)

    @bot.on_timer("remind")
    @watched()
    def remind(thread, timer):
        tape.add("rang", timer.data)
        thread.update_state(lambda state: advance(state, reminded=lambda n: n + 1))
        add_row(thread, f"reminded {timer.data}")

    @bot.on_action("pay")
    @watched()
    def pay(thread, action):
        tape.add("decided", action.data, action.choice, action.click.id)
        thread.update_state(lambda state: advance(state, paid=lambda n: n + 1))
        add_row(thread, f"paid {action.data}")

    return bot
