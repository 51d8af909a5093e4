"""Keeps the workers fed, and hurts them, their connections and their server."""

import faulthandler
import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import wait

from chat_state.exceptions import StoreUnavailable
from tests.chaos import worker
from tests.chaos.bot import make_bot
from tests.chaos.checker import check, check_agents, set_aside_in
from tests.chaos.platform import Platform
from tests.support import backends
from tests.support.processes import FORK
from tests.support.proxy import Proxy
from tests.support.servers import Redis

DELIVERIES = ("inline", "background", "celery")
RESUME_EVERY = 0.25
LOST_REPLIES = 0.005
RAISING = 0.03
OUTAGE = 3


def _agents():
    return import_module("tests.chaos.agents")  # Only a crowd needs pydantic-ai.


@dataclass
class Process:
    child: object
    pipe: object = None
    """None for a Celery worker."""
    idle: bool = False
    event: object = None


class Chaos:
    """With ``calm`` no process is killed or frozen, and the lease outlasts the server's restart."""

    def __init__(
        self,
        backend,
        store,
        children,
        tape,
        *,
        seed,
        events,
        conversations,
        faults,
        delivery="inline",
        calm=False,
        crowd=False,
        lost_replies=LOST_REPLIES,
        sabotage=None,
    ):
        self.backend, self.store, self.children, self.tape = backend, store, children, tape
        self.delivery, self.sabotage, self.lease = delivery, sabotage, 30 if calm else 1
        self.lost_replies = lost_replies
        self.rng = rng = random.Random(seed)
        # Half the kills and freezes strike inside a handler, the rest wherever the process then is.
        signals = [] if calm else (["kill", "freeze"] * faults)[: faults // 2]
        raises = ["raise"] * round(events * RAISING)
        self.platform = Platform(rng, events, conversations, signals + raises)
        if crowd:
            self.platform.add_steps([*_agents().scripts(rng, events // 10, conversations // 8)])
        blind = signals + (["cut"] * (faults // 2) + ["restart"]) * (backend != "sqlite")
        blind += ["outage"] * (crowd * (1 + faults // 20))
        self.crowd, self.outage, self.outage_until = crowd, tape.path.with_name("outage"), 0
        self.blind = sorted(zip(rng.sample(range(events), len(blind)), blind, strict=True))
        self.faults, self.killed, self.thaw_at = Counter(), set(), {}
        self.handlers = Counter()
        """How many are running, by process."""

    def run(self):
        with ExitStack() as stack:
            self.proxy = self.backend != "sqlite" and stack.enter_context(
                Proxy(self.backend, self.store.key_prefix)
            )
            if self.proxy:
                self.proxy.loss.value = self.lost_replies
            if self.delivery == "celery":
                from celery import Celery

                broker = stack.enter_context(Redis("--appendonly", "no"))
                self.celery = stack.enter_context(Celery(broker=broker.url))
                self.celery.set_default()
            self.bot = make_bot(self.store, self.tape, self.delivery, self.lease, self.crowd)
            self.agents = self.make_agents(self.store)
            kinds = [True, True, *[self.delivery != "celery"] * 2]
            self.processes = [self.spawn(takes_events) for takes_events in kinds]
            started = time.monotonic()
            self.drive()
            for each in self.processes:
                each.child.process.kill()
            self.faults["lost replies"] = self.proxy and self.proxy.lost.value
        seconds = round(time.monotonic() - started)
        self.set_aside = set_aside_in(self.tape.read(), self.bot)
        report = check(self.tape.read(), self.platform.harmless, self.bot, self.killed)
        if self.crowd:
            report |= check_agents(self.tape.read(), self.platform.steps, self.agents)
        return report | self.faults | {"seconds": seconds}

    def make_agents(self, store):
        return self.crowd and _agents().make_channel(store, self.tape, self.delivery, self.lease)

    def spawn(self, takes_events):
        ours, theirs = FORK.Pipe()

        def work():
            faulthandler.enable(sys.__stderr__)
            worker.size_for_one_machine()
            worker.sabotage(self.sabotage)
            worker.tape_failures(self.tape)
            store = self.proxy.store if self.proxy else self.store
            bot = make_bot(store, self.tape, self.delivery, self.lease, self.crowd)
            agents = self.make_agents(store)
            worker.serve(bot, agents, theirs) if takes_events else worker.work_for_celery()

        child = self.children.fork(work)
        theirs.close()
        return Process(child, ours if takes_events else None)

    def drive(self):
        resumed_at = progressed_at = time.monotonic()
        while time.monotonic() - progressed_at < (5 if self.sabotage else 60):
            pipes = {each.pipe: each for each in self.processes if each.pipe}
            for pipe in wait(pipes, 0.02):
                self.hear(pipes[pipe])
            moved = self.read_tape()
            self.hurt()
            is_put_off = self.platform.retry_put_off()
            now = time.monotonic()
            if now - resumed_at > RESUME_EVERY and self.resume():
                resumed_at = now
            for each in self.free():
                if self.platform.ready:
                    self.hand(each, self.platform.take())
            if moved or self.platform.ready or self.thaw_at or any(p.event for p in self.processes):
                progressed_at = now
            elif not is_put_off and self.is_drained():
                return

    def free(self):
        return [
            each
            for each in self.processes
            if each.idle and each.child.process.pid not in self.thaw_at
        ]

    def resume(self):
        if self.delivery == "celery":
            return self.celery.send_task("chat_state.tasks.resume_turns", expires=1)
        if self.delivery == "background":  # It only lets a new process know that it serves.
            return [self.hand(each, None) for each in self.free()]
        return any(self.hand(each, None) for each in self.free()[:1])

    def is_drained(self):
        with suppress(StoreUnavailable):
            scopes = [each.scope for each in (self.bot, self.agents) if each]
            busy = self.store.storage.turns.due(scopes, 1, within=3600)  # Timers too.
            return not (busy or self.read_tape() or self.has_running_handler())

    def has_running_handler(self):
        """A thawed worker goes on with a turn that the store may have seen finished long ago."""
        return any(self.handlers[each.child.process.pid] for each in self.processes)

    def hand(self, to, event):
        to.idle, to.event = False, event
        with suppress(OSError):
            to.pipe.send(event)
        return True

    def hear(self, source):
        with suppress(EOFError, OSError):
            kind = source.pipe.recv()
            self.settle(source, answered=kind == "answered")
            source.idle = kind == "idle"

    def settle(self, source, *, answered):
        if event := source.event:
            (self.platform.on_answer if answered else self.platform.unanswered)(event)
        source.event = None

    def read_tape(self):
        entries = self.tape.read_on()
        for kind, *details in entries:
            if kind == "tokens":
                self.platform.on_tokens(*details)
            elif kind == "handlers":
                self.handlers[details[0]] += details[1]
            elif kind in ("kill", "freeze", "raise"):
                self.count(kind, *details)
        return bool(entries)

    def count(self, kind, pid=None):
        self.faults[kind] += 1
        if kind == "freeze":
            self.thaw_at[pid] = time.monotonic() + 2.5 * self.lease

    def hurt(self):
        for number, each in enumerate(self.processes):
            process = each.child.process
            if not process.is_alive():
                assert each.child.was_killed(), process.exitcode or each.child.result()
                self.killed.add(process.pid)
                self.settle(each, answered=False)
                self.processes[number] = self.spawn(bool(each.pipe))
        if self.outage_until < time.monotonic():
            self.outage.unlink(missing_ok=True)
        for pid, at in list(self.thaw_at.items()):
            if at < time.monotonic():
                del self.thaw_at[pid]
                if pid not in self.killed:
                    os.kill(pid, signal.SIGCONT)
        awake = [p for each in self.processes if (p := each.child.process.pid) not in self.thaw_at]
        if awake and self.blind and self.blind[0][0] < self.platform.answered:
            self.strike(self.blind.pop(0)[1], self.rng.choice(awake))

    def strike(self, kind, pid):
        if kind == "cut":
            self.proxy.cut()
        elif kind == "outage":
            self.outage.touch()
            self.outage_until = time.monotonic() + OUTAGE
        elif kind != "restart":
            os.kill(pid, signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        elif server := backends.started.get(self.backend):
            server.stop()
            server.start()
        else:
            return  # The server is the user's own.
        self.count(kind, pid)
