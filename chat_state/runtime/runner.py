"""Claims a conversation's turns and runs them, one after another."""

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Literal

from django.db import connections

from chat_state import signals
from chat_state.exceptions import LeaseLost, StoreUnavailable
from chat_state.process.callers import Caller, run_blocking
from chat_state.process.threads import adopt_thread
from chat_state.process.transactions import after_commit
from chat_state.runtime import broker, schedule
from chat_state.runtime.attempt import Attempt, Ending
from chat_state.runtime.lease import lease_length
from chat_state.runtime.notify import notify_turn
from chat_state.runtime.schedule import MAX_DEATHS, Claim
from chat_state.stores.changes import change
from chat_state.stores.records import Change, Conversation, Turn, View

if TYPE_CHECKING:
    from chat_state.runtime.channel import Channel

logger = logging.getLogger("chat_state")

_DIED = f"The turn's worker died, or lost the store, {MAX_DEATHS} times while running it."


class Runner:
    def __init__(self, channel: "Channel", conversation: Conversation, own_id: str = "") -> None:
        self._channel, self._conversation, self._own_id = channel, conversation, own_id
        self._rules = channel.config.rules
        self.own: Ending | None = None
        """How the caller's own turn ended, if it ran here."""
        self.count = 0

    def attempt(self, claim: Claim) -> Attempt:
        """Call this in the thread that made the claim, so that renewal starts at once."""
        return Attempt(self._channel, claim, self._after_timeout)

    async def run(self, caller: Caller, attempt: Attempt, payload: str | None = None) -> bool:
        """Run one turn, and say whether to go on."""
        own = attempt.turn_id == self._own_id
        ending = await attempt.run(caller, payload, own=own)
        self.count += 1
        if own:
            self.own = ending
        if isinstance(ending.error, SystemExit | KeyboardInterrupt):
            raise ending.error
        return ending.more

    async def run_next(self, caller: Caller, only: str | None = None) -> bool:
        """With ``only``, do nothing unless that turn is next."""
        attempt = await caller.store(self._claim, only)
        return attempt is not None and await self.run(caller, attempt)

    async def drain(self, caller: Caller) -> None:
        while await self.run_next(caller):
            pass

    async def proceed(self, caller: Caller) -> None:
        """Get recorded turns going, as the channel's delivery says. If that fails, resume will."""
        try:
            if self._channel.delivery == "celery" and not broker.is_eager():
                await caller.store(self._wake)
            else:
                await self.drain(caller)
        except StoreUnavailable as error:
            logger.warning("Turns of channel %r wait for resume: %s", self._channel.name, error)

    def proceed_on_commit(self) -> None:
        after_commit(lambda: run_blocking(self.proceed))

    def _wake(self) -> None:
        view = self._channel.store.storage.turns.load(self._conversation)
        if turn := schedule.next_turn(view, self._rules):
            broker.wake(self._channel, turn)

    def _claim(self, only: str | None) -> Attempt | None:
        turns = self._channel.store.storage.turns
        while found := turns.transact(self._conversation, partial(self._decide, only)):
            only = None
            if isinstance(found, Claim):
                return self.attempt(found)
            if isinstance(found, Turn):
                notify_turn(signals.turn_failed, self._channel, found, error=LeaseLost(_DIED))
        return None

    def _decide(
        self, only: str | None, view: View
    ) -> tuple[Claim | Turn | Literal["ignored"] | None, Change | None]:
        found = schedule.next_turn(view, self._rules)
        if found is None or only not in (None, found.id):
            return None, None
        if found.status == "held" and not view.subscribed:
            return "ignored", change(view, remove=found)
        turn = found._replace(deaths=found.deaths + (found.status == "running"))
        if turn.deaths >= MAX_DEATHS:
            turn = schedule.failed(turn, view, self._rules, LeaseLost(_DIED), needs_operator=True)
            return turn, change(view, update=(found, turn))
        turn = schedule.started(turn, view, lease_length(self._channel.store, self._rules))
        writes = change(view, update=(found, turn))
        return Claim.after(view, writes, turn), writes

    def _after_timeout(self, end_turn: Callable[[], bool]) -> None:
        """The thread that held the conversation hangs, so a new one stands in for it."""
        adopt_thread()
        try:
            if end_turn():
                run_blocking(Runner(self._channel, self._conversation).proceed)
        except StoreUnavailable as error:
            logger.warning("A timeout in channel %r went unrecorded: %s", self._channel.name, error)
        finally:
            connections.close_all()
