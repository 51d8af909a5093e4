"""Finds the turns that nobody holds, and gets them going."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from chat_state.process.callers import Caller, run_blocking
from chat_state.runtime import broker, schedule
from chat_state.runtime.runner import Runner
from chat_state.stores.records import Conversation

if TYPE_CHECKING:
    from chat_state.runtime.channel import Channel

JOB = "resume_turns"
# Beat sends fresh messages all the time, so under a backlog the old ones only lengthen it.
_WAKE_EXPIRY = 300


def unheld(channel: "Channel") -> Iterator[Conversation]:
    storage = channel.store.storage
    storage.jobs.mark(JOB)
    for conversation in storage.turns.busy(channel.scope):
        if schedule.next_turn(storage.turns.load(conversation), channel.config.rules):
            yield conversation


async def resume(channel: "Channel", caller: Caller) -> int:
    """Run them here, whatever the delivery: this must work while the broker is down."""
    count, conversations = 0, unheld(channel)
    while not caller.cancellation and (
        found := await caller.store(lambda: next(conversations, None))
    ):
        runner = Runner(channel, found)
        await runner.drain(caller)
        count += runner.count
    return count


def resume_by_delivery(channel: "Channel") -> None:
    if channel.delivery == "inline" or broker.is_eager():
        channel.resume()
        return
    for conversation in unheld(channel):
        broker.wake(channel, conversation, expires=_WAKE_EXPIRY)


def run_one(channel: "Channel", key: str) -> None:
    """One turn, then the back of the broker's queue, so that other conversations get theirs."""
    runner = Runner(channel, channel.scope.conversation(key))
    if run_blocking(runner.run_next):
        run_blocking(runner.proceed)
