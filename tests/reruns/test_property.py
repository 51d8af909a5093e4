"""Random handlers, stopped after each of their calls in turn, end as they do with no fault."""

import random
from contextlib import suppress
from functools import partial
from itertools import count

import pytest

from chat_state import TranscriptsConfig
from chat_state.exceptions import LeaseLost
from chat_state.testing import advance
from chat_state.testing.helpers import wait_until
from tests.reruns.flaky import Flaky, Rows
from tests.support.backends import DATABASES
from tests.support.events import click, mention, texts
from tests.support.processes import die

CALLS = ["read", "set", "add", "update", "append", "last", "approval", "toggle", "atomic"]
CALLS += ["approval", "revoke", "schedule", "schedule", "unschedule"]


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

    def __init__(self, thread, rows, tape, stop_after=None, stop=None):
        self.thread, self.rows, self.stop_after, self.stop = thread, rows, stop_after, stop
        self.tape, self.is_draft = tape, False
        self.calls, self.in_step, self.seen, self.tokens = 0, False, [], []

    def after_call(self, result=None):
        self.calls += 1
        if self.calls == self.stop_after:
            self.stop(self.thread)
        return result

    def play(self, program):
        for call, number, *inner in program:
            seen = self.after_call(getattr(self, call)(number, *inner))
            if not self.in_step:
                self.seen.append(seen)

    def draft(self, number):
        return f"abandoned {number}" if self.is_draft and not self.in_step else f"final {number}"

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
        data = [number, self.draft(number)]
        token = self.thread.approval("pay", data, choices=["yes"], timeout=5000)["yes"]
        self.tape.add("token", self.thread.conversation, number, token)
        self.tokens.append(token)

    def revoke(self, number):
        return bool(self.tokens) and self.thread.revoke(self.tokens.pop())

    def schedule(self, number):
        self.thread.schedule("ring", self.draft(number), after=1000, key=number % 2)

    def unschedule(self, number):
        self.thread.unschedule("ring", key=number % 2)

    def once(self, number, body):
        def step():
            outer, self.in_step = (self.in_step, self.tokens), True
            self.tokens = own = []
            self.play(body)
            self.in_step, self.tokens = outer
            if not self.thread.cancelled:
                self.tape.add("step", self.thread.conversation, number)
            return own

        tokens = self.thread.once(f"step {number}", step)
        self.tokens += tokens

    def atomic(self, number):
        def write():
            self.after_call(self.rows.add(f"{self.thread.conversation}/{number}"))

        if self.rows:
            self.thread.once(f"row {number}", write, atomic=True)


def doomed(end):
    """Before it ends so, it makes writes that no clean run has."""

    def stop(thread):
        thread.transcript.append("never to be kept")
        thread.schedule("ring", "never to fire", after=1000, key="later")
        thread.unschedule("ring", key="earlier")
        end()

    return stop


def raise_(error):
    raise error


class Scene:
    """One program, and a conversation for each point at which it can be stopped."""

    def __init__(self, make_channel, rows, tape, seed, mode="serial"):
        self.make_channel, self.rows, self.tape, self.mode = make_channel, rows, tape, mode
        self.seed, self.rng, self.finished, self.later = seed, random.Random(seed), {}, {}
        self.program = generate(self.rng, count(1), 8)
        self.begin("clean")
        self.send("clean"), self.send_another_users("clean")
        self.points = range(1, self.finished["clean"].calls + 1)

    def deploy(self, stop_after=None, stop=None, **options):
        channel = self.make_channel(
            concurrency=self.mode, transcripts=TranscriptsConfig(), **options
        )

        @channel.on_action("pay")
        def pay(thread, action):
            self.later[thread.conversation].append(
                action.data if action.timed_out else action.data[0]
            )

        channel.on_timer("ring")(lambda t, timer: self.later[t.conversation].append(timer.data))

        @channel.on_message
        def answer(thread, message):
            if message.actor == "another":
                thread.schedule("ring", "theirs", after=1000, key="later")
            elif message.text == "q" or message.earlier:
                if self.mode == "interrupt":  # What an interrupted turn wrote stays written.
                    thread.set_state([self.seed]), thread.unsubscribe()
                is_stopped = stop and not message.earlier
                run = Run(thread, self.rows, self.tape, *(stop_after, stop) if is_stopped else ())
                run.is_draft = bool(stop) and self.mode == "serial"
                run.play(self.program)
                if run.is_draft:  # A later attempt has fewer calls, for it skips finished steps.
                    stop(thread)
                if not thread.cancelled:
                    self.finished[thread.conversation] = run

        return channel

    def begin(self, name):
        thread, self.later[name] = self.deploy().thread(name), []
        thread.set_state([self.seed])
        thread.schedule("ring", "from before", after=1000, key="earlier")

    def send(self, name, *stopping, text="q", **options):
        with suppress(Flaky, SystemExit, LeaseLost):
            self.deploy(*stopping, **options).dispatch(mention(text, conversation=name, actor=name))

    def send_another_users(self, name):
        self.deploy().dispatch(mention("theirs", conversation=name, actor="another"))

    def endings(self):
        """Every attempt's buttons of the even approvals are clicked. The rest time out."""
        channel, tokens = self.deploy(), self.tape.read("token")
        self.rng.shuffle(tokens)
        for name, number, token in tokens:
            if number % 2 == 0:
                channel.dispatch(click(token, conversation=name, actor=name))
        advance(channel, 10_000)
        assert channel.failed() == []
        return {
            name: {
                "state": (channel.thread(name).state(), channel.thread(name).is_subscribed()),
                "timers and decisions": sorted(map(str, self.later[name])),
                "steps": [number for at, number in self.tape.read("step") if at == name],
                "rows": self.rows and self.rows.names(f"{name}/"),
                "seen": run.seen,
                "transcript": texts(channel.transcripts.list(f"web:{name}")),
            }
            for name, run in self.finished.items()
        }


@pytest.fixture
def make_scene(make_channel, backend, store, tape):
    return partial(Scene, make_channel, Rows(store) if backend in DATABASES else None, tape)


def seeds(quick, more):
    volume = [pytest.param(seed, marks=pytest.mark.volume) for seed in range(quick, quick + more)]
    return pytest.mark.parametrize("seed", [*range(quick), *volume])


def rerun_at_each_point(scene, backend, children, fault):
    for point in scene.points:
        scene.begin(name := f"c{point}")
        if fault == "raises":
            scene.send(name, point, doomed(lambda: raise_(Flaky)))
            scene.send(name, scene.rng.choice(scene.points), doomed(lambda: raise_(Flaky)))
            scene.send_another_users(name)
        elif backend == "memory":  # It would die with the process.
            scene.send(name, point, doomed(lambda: raise_(SystemExit)))
        else:
            children.fork(partial(scene.send, name, point, doomed(die), lock_ttl=1)).was_killed()

    channel = scene.deploy()
    channel.retry_failed()
    wait_until(lambda: channel.resume() >= 0 and len(scene.finished) == len(scene.points) + 1)
    for point in scene.points:
        scene.send_another_users(f"c{point}")  # A duplicate, if it came between the attempts.
    endings = scene.endings()
    for point in scene.points:
        assert scene.finished[f"c{point}"].thread.attempt > 1
        assert endings[f"c{point}"] == endings["clean"], (point, scene.program)


def interrupt_at_each_point(scene):
    for point in scene.points:
        scene.begin(name := f"c{point}")
        scene.send(name, point, lambda thread: scene.send(thread.conversation, text="and thanks"))
        scene.send_another_users(name)
    endings = scene.endings()
    for point in scene.points:
        for ending in (endings["clean"], endings[f"c{point}"]):
            ending["seen"] = ending["transcript"] = None  # They have the second message too.
        assert endings[f"c{point}"] == endings["clean"], (point, scene.program)


@pytest.mark.parametrize("fault", ["raises", "is killed"])
@pytest.mark.quick_for(["raises"], ["postgres"], ["redis"])
@seeds(1, 5)
@pytest.mark.system
def test_a_rerun_ends_as_a_clean_run(make_scene, backend, children, seed, fault):
    rerun_at_each_point(make_scene(seed), backend, children, fault)


@pytest.mark.quick_for(["postgres"], ["redis"], ["memory"])
@seeds(1, 5)
def test_so_does_an_interrupted_run(make_scene, seed):
    interrupt_at_each_point(make_scene(seed, "interrupt"))


@pytest.mark.backends("memory")
@seeds(6, 60)
def test_many_more_programs(make_scene, tape, backend, children, seed):
    rerun_at_each_point(make_scene(100 + seed), backend, children, "raises")
