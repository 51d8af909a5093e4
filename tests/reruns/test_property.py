"""Random handlers, stopped after each of their calls in turn, end as they do with no fault."""

import random
from contextlib import suppress
from itertools import count

import pytest

from chat_state import TranscriptsConfig
from chat_state.exceptions import LeaseLost
from chat_state.testing.helpers import wait_until
from tests.reruns.flaky import Flaky, Rows, data_behind, keep_data
from tests.support.backends import DATABASES
from tests.support.events import mention, texts
from tests.support.processes import die

CALLS = ["read", "set", "add", "update", "append", "last", "approval", "toggle", "atomic"]


def generate(rng, numbers, size, depth=0):
    """A list of calls, each with a number of its own. Branches and steps hold further lists."""
    program = []
    for _ in range(size):
        call = rng.choice(CALLS + ["branch", "once", "once"] * (depth < 2))
        parts = {"branch": 2, "once": 1}.get(call, 0)
        inner = [generate(rng, numbers, rng.randint(1, 3), depth + 1) for _ in range(parts)]
        program.append((call, next(numbers), *inner))
    return program


class Run:
    """One attempt. A doomed one drafts other text than the last will, as a model would."""

    def __init__(self, thread, rows, stop_after=None, stop=None):
        self.thread, self.rows, self.stop_after, self.stop = thread, rows, stop_after, stop
        self.calls, self.in_step, self.seen, self.tokens = 0, False, [], []

    def after_call(self, result=None):
        self.calls += 1
        if self.calls == self.stop_after:
            self.thread.transcript.append("never to be kept")
            self.stop()
        return result

    def play(self, program):
        for call, number, *inner in program:
            seen = self.after_call(getattr(self, call)(number, *inner))
            if not self.in_step:
                self.seen.append(seen)

    def draft(self, number):
        return f"abandoned {number}" if self.stop and not self.in_step else f"final {number}"

    def read(self, number):
        return self.thread.state()

    def set(self, number):
        self.thread.set_state([number])

    def add(self, number):
        self.thread.set_state([*self.after_call(self.thread.state()), number])

    def update(self, number):
        return self.thread.update_state(lambda state: [*state, number])

    def branch(self, number, even, odd):
        self.play(odd if sum(self.after_call(self.thread.state())) % 2 else even)

    def toggle(self, number):
        was = self.after_call(self.thread.is_subscribed())
        self.thread.unsubscribe() if was else self.thread.subscribe()
        return was

    def append(self, number):
        self.thread.transcript.append(self.draft(number))

    def last(self, number):
        return texts(self.thread.transcript.last(3))

    def approval(self, number):
        self.tokens.append(self.thread.approval("pay", self.draft(number), choices=["yes"])["yes"])

    def once(self, number, body):
        def step():
            outer, self.in_step = (self.in_step, self.tokens), True
            self.tokens = own = []
            self.play(body)
            self.in_step, self.tokens = outer
            return own

        tokens = self.thread.once(f"step {number}", step)
        self.tokens += tokens

    def atomic(self, number):
        def write():
            self.after_call(self.rows.add(f"{self.thread.conversation}/{number}"))

        if self.rows:
            self.thread.once(f"row {number}", write, atomic=True)


def raise_(error):
    raise error


@pytest.mark.parametrize("fault", ["raises", "is killed"])
@pytest.mark.parametrize("seed", range(4))
def test_a_rerun_ends_as_a_clean_run(make_channel, backend, store, children, seed, fault):
    rng = random.Random(seed)
    program = generate(rng, count(1), 7)
    rows, finished = Rows(store) if backend in DATABASES else None, {}

    def deploy(stop_after=None, stop=None, **options):
        channel = make_channel(concurrency="serial", transcripts=TranscriptsConfig(), **options)
        channel.on_action("pay")(keep_data(channel))

        @channel.on_message
        def answer(thread, message):
            run = Run(thread, rows, stop_after, stop)
            run.play(program)
            if stop:  # A later attempt has fewer calls, for it skips the finished steps.
                stop()
            finished[thread.conversation] = run

        return channel

    def send(channel, name):
        with suppress(Flaky, SystemExit, LeaseLost):
            channel.dispatch(mention("q", conversation=name, actor=name))

    def ending(channel, name):
        thread, run = channel.thread(name), finished[name]
        return {
            "state": (thread.state(), thread.is_subscribed()),
            "seen": run.seen,
            "transcript": texts(channel.transcripts.list(f"web:{name}")),
            "tokens": [data_behind(channel, token, name, name) for token in run.tokens],
            "rows": rows and rows.names(f"{name}/"),
        }

    deploy().thread("clean").set_state([seed])
    send(deploy(), "clean")
    calls = finished["clean"].calls
    for point in range(1, calls + 1):
        name = f"c{point}"
        deploy().thread(name).set_state([seed])
        if fault == "raises":
            for stop_after in (point, rng.randint(1, calls)):
                send(deploy(stop_after, lambda: raise_(Flaky)), name)
        elif backend == "memory":  # It would die with the process.
            send(deploy(point, lambda: raise_(SystemExit)), name)
        else:
            children.fork(lambda: send(deploy(point, die, lock_ttl=1), name)).was_killed()  # noqa: B023

    channel = deploy()
    for turn in channel.failed():
        channel.retry(turn.turn_id)
    wait_until(lambda: channel.resume() >= 0 and len(finished) == calls + 1)
    clean = ending(channel, "clean")
    for point in range(1, calls + 1):
        assert finished[f"c{point}"].thread.attempt > 1
        assert ending(channel, f"c{point}") == clean, (point, program)
