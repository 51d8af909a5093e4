"""A worker: dispatches what it is handed, resumes when idle, and writes down all it does."""

import os
import signal
import time
from contextlib import suppress

from chat_state import Click
from chat_state.exceptions import LeaseLost, StoreUnavailable
from chat_state.runtime import lease
from chat_state.runtime.turns import admission, transitions
from tests.support.processes import die

SABOTAGE = ("fencing", "recovery")


def _sabotage(what):
    if what == "fencing":
        lease.Lease.write = lambda self, operation, step=None: operation(None)
        lease.Lease.renew = lambda self: None
    elif what == "recovery":
        due_at = transitions.due_at
        transitions.due_at = lambda turn, clock: due_at(turn, clock) + 3600 * bool(turn.owner)


def _add_handlers(channel, tape, pipe):
    @channel.on_message
    def answer(thread, message):
        run = (message.conversation, message.text, thread.attempt)
        tape.add("start", *run, time.monotonic())
        fault = message.data["fault"] if thread.attempt == 1 else None
        if fault:
            pipe.send((fault,))
            die() if fault == "kill" else os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(0.002)
        tape.add("writing", *run)
        thread.set_state(run)
        tape.add("wrote", *run)
        thread.transcript.append(message.text)
        if message.data["approval"]:
            tokens = thread.approval("pay", message.text, choices=["approve", "deny"])
            pipe.send(("tokens", message.conversation, message.text, tokens))

    @channel.on_action("pay")
    def pay(thread, action):
        tape.add("decided", action.data, action.choice, action.click.id)


def serve(channel, tape, pipe, sabotage):
    _sabotage(sabotage)
    _add_handlers(channel, tape, pipe)
    admit = admission.Admission.admit

    def admit_and_answer(self, *arguments):
        """Answer the platform as soon as the event is recorded, before its turn runs."""
        verdict = admit(self, *arguments)
        kind = "click" if isinstance(self.event, Click) else "accepted"
        tape.add(kind, self.event.conversation, self.event.id, verdict.outcome)
        pipe.send(("answered",))
        return verdict

    admission.Admission.admit = admit_and_answer
    while True:
        pipe.send(("idle",))
        event = pipe.recv()
        with suppress(LeaseLost, StoreUnavailable):
            channel.dispatch(event) if event else channel.resume()
