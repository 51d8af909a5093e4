"""Finds the turns that nobody holds, and gets them going."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from chat_state.process.callers import Caller, run_blocking
from chat_state.runtime import broker, schedule
from chat_state.runtime.runner import Runner
from chat_state.stores.records import Turn

if TYPE_CHECKING:
    from chat_state.runtime.channel import Channel

JOB = "resume_turns"
# Beat sends fresh messages all the time, so under a backlog the old ones only lengthen it.
_WAKE_EXPIRY = 300


def unheld(channel: "Channel") -> Iterator[Turn]:
    storage = channel.store.storage
    storage.jobs.mark(JOB)
    for conversation in storage.turns.busy(channel.scope):
        if turn := schedule.next_turn(storage.turns.load(conversation), channel.config.rules):
            yield turn


async def resume(channel: "Channel", caller: Caller) -> int:
    """Run them here, whatever the delivery: this must work while the broker is down."""
    count, turns = 0, unheld(channel)
    while not caller.cancellation and (found := await caller.store(lambda: next(turns, None))):
        runner = Runner(channel, found.conversation)
        await runner.drain(caller)
        count += runner.count
    return count


def resume_by_delivery(channel: "Channel") -> None:
    if channel.delivery == "inline" or broker.is_eager():
        channel.resume()
        return
    for turn in unheld(channel):
        broker.wake(channel, turn, expires=_WAKE_EXPIRY)


def run_one(channel: "Channel", key: str, turn_id: str) -> None:
    """One turn, then the back of the broker's queue, so that other conversations get theirs."""
    # A burst sends many messages for the same turn. Did each run whatever is next, the burst
    # would fill the broker's queue with its own turns. In parallel mode each is meant to.
    only = None if channel.config.rules.mode == "parallel" else turn_id
    runner = Runner(channel, channel.scope.conversation(key))
    if run_blocking(lambda caller: runner.run_next(caller, only)):
        run_blocking(runner.proceed)
