"""Keeps four workers fed, and hurts them."""

import random
import signal
import time
from dataclasses import dataclass
from multiprocessing.connection import wait

from chat_state import Channel, StoreConfig, TranscriptsConfig
from chat_state.exceptions import StoreUnavailable
from chat_state.runtime import registry
from tests.chaos import worker
from tests.chaos.checker import check
from tests.chaos.platform import Platform
from tests.support.processes import FORK

LEASE = 1.0
FREEZE = 2.5 * LEASE
RESUME_EVERY = 0.25
WORKERS = 4


@dataclass
class Worker:
    child: object
    pipe: object
    idle: bool = False
    event: object = None
    thaw_at: float | None = None


class Chaos:
    def __init__(
        self, store, children, tape, *, seed, events, conversations, faults, sabotage=None
    ):
        self.children, self.tape, self.sabotage = children, tape, sabotage
        self.rng = rng = random.Random(seed)
        options = {"concurrency": "serial", "lock_ttl": LEASE, "dedup_ttl": 3600}
        registry.channels.pop("chaos", None)
        self.channel = Channel(
            "chaos", store=StoreConfig(adapter=store, transcripts=TranscriptsConfig(), **options)
        )
        # Half the faults strike inside a handler. The rest strike wherever the worker then is.
        kinds = ["kill", "freeze"] * faults
        self.platform = Platform(rng, events, conversations, kinds[: faults // 2])
        moments = sorted(rng.sample(range(events), faults - faults // 2))
        self.blind = list(zip(moments, kinds, strict=False))
        self.faults = {"kill": 0, "freeze": 0}
        self.workers = [self.spawn() for _ in range(WORKERS)]

    def spawn(self):
        ours, theirs = FORK.Pipe()
        child = self.children.fork(
            lambda: worker.serve(self.channel, self.tape, theirs, self.sabotage)
        )
        theirs.close()
        return Worker(child, ours)

    def run(self):
        started = resumed_at = progressed_at = time.monotonic()
        while time.monotonic() - progressed_at < 2 * FREEZE:
            for pipe in wait([each.pipe for each in self.workers], 0.05):
                self.hear(next(each for each in self.workers if each.pipe is pipe))
            self.hurt()
            now = time.monotonic()
            for each in (each for each in self.workers if each.idle and not each.thaw_at):
                if now - resumed_at > RESUME_EVERY:
                    resumed_at = now
                    self.hand(each, None)
                elif self.platform.ready:
                    self.hand(each, self.platform.take())
            if self.platform.ready or any(each.event or each.thaw_at for each in self.workers):
                progressed_at = now
            elif self.is_drained():
                break
        for each in self.workers:
            each.child.signal(signal.SIGKILL)
        report = check(self.tape.read(), self.platform.sent, self.channel)
        return report | self.faults | {"seconds": round(time.monotonic() - started)}

    def is_drained(self):
        try:
            busy = list(self.channel.store.storage.turns.busy(self.channel.scope))
        except StoreUnavailable:
            return False
        return not busy and not any(each.pipe.poll() or not each.idle for each in self.workers)

    def hand(self, to, event):
        to.idle, to.event = False, event
        try:
            to.pipe.send(event)
        except OSError:
            self.replace(to)

    def hear(self, source):
        try:
            kind, *details = source.pipe.recv()
        except (EOFError, OSError):
            return self.replace(source)
        if kind == "tokens":
            self.platform.on_tokens(*details)
        elif kind in self.faults:
            self.count(source, kind)
        else:
            self.settle(source, answered=kind == "answered")
            source.idle = kind == "idle"
        return None

    def settle(self, source, *, answered):
        if event := source.event:
            (self.platform.on_answer if answered else self.platform.unanswered)(event)
        source.event = None

    def replace(self, dead):
        self.settle(dead, answered=False)
        assert dead.child.was_killed(), dead.child.result()
        self.workers[self.workers.index(dead)] = self.spawn()

    def count(self, victim, kind):
        self.faults[kind] += 1
        victim.thaw_at = time.monotonic() + FREEZE if kind == "freeze" else None

    def hurt(self):
        for each in self.workers:
            if each.thaw_at and each.thaw_at < time.monotonic():
                each.thaw_at = None
                each.child.signal(signal.SIGCONT)
        awake = [each for each in self.workers if not each.thaw_at]
        if awake and self.blind and self.blind[0][0] < self.platform.answered:
            victim, (_, kind) = self.rng.choice(awake), self.blind.pop(0)
            victim.child.signal(signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
            self.count(victim, kind)
