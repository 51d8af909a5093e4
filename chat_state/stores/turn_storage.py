"""Where turns are kept, and the one way to change them: load, decide, compare and swap."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from chat_state.exceptions import StoreUnavailable
from chat_state.process.waiting import sleep
from chat_state.stores import damage
from chat_state.stores.blocking import MayBlock
from chat_state.stores.changes import change, recount
from chat_state.stores.outages import persistently
from chat_state.stores.records import (
    Census,
    Change,
    Conversation,
    Due,
    Fence,
    Head,
    Scope,
    Snapshot,
    Turn,
    TurnContents,
)

T = TypeVar("T")
Decide = Callable[[Snapshot], tuple[T, Change | None]]

# Each lost race is someone else's progress, so only a broken store keeps one caller out so long.
_MAX_RACES = 5000
# Enough for a few new connections, and short enough for a webhook to answer with its error.
PATIENCE = 0.5


class CommitUnknown(StoreUnavailable):
    """The store went away before it said whether a commit was made. This would be its result."""

    def __init__(self, cause: StoreUnavailable, result: object) -> None:
        super().__init__(*cause.args)
        self.result = result

    def __reduce__(self) -> tuple[type[StoreUnavailable], tuple[object, ...]]:
        return StoreUnavailable, self.args


class TransactionLost(StoreUnavailable):
    """A user's transaction lost its connection. It has either rolled back or committed."""


class TurnStorage(MayBlock, ABC):
    """Turns change by compare-and-swap on their conversation's head."""

    using: str | None = None
    """The Django database that has the turns, if they are in one."""

    @abstractmethod
    def load(self, conversation: Conversation, turn_id: str = "", action_id: str = "") -> Snapshot:
        """The conversation at one moment, with the turn and the action that have these ids."""

    def load_durable(self, conversation: Conversation, turn_id: str, action_id: str) -> Snapshot:
        """The same, for an answer such as "duplicate": no crash can undo the turn or the decision.

        A store overrides it if others can see a write before it is on disk.
        """
        return self.load(conversation, turn_id, action_id)

    @abstractmethod
    def commit(self, snapshot: Snapshot, change: Change) -> bool:
        """Apply ``change`` if the head still has the version in ``snapshot``.

        The store notes when a turn is first saved as running, for ``EntryQuery.turn_id``.
        """

    @abstractmethod
    def renew(self, fence: Fence, ttl: float) -> None:
        """Make the lease end ``ttl`` from now. The head stays as it is."""

    @abstractmethod
    def renew_all(self, leases: Mapping[Fence, float]) -> dict[Fence, float]:
        """Renew each for its length, in one round trip, and give what ``time_left`` would.

        It waits for no turn that someone has locked. That one's lease stays as it is.
        """

    @abstractmethod
    def time_left(self, fences: Collection[Fence]) -> dict[Fence, float]:
        """The seconds for which each of these leases that is live will last."""

    def reconnect(self) -> None:  # Only a store that keeps connections needs it.
        """Have the next call use a new connection: the last one has gone silent."""

    def remove_idle_head(self, conversation: Conversation) -> None:
        """For an erasure. Only a store whose heads hold their conversation's key needs it."""

    @abstractmethod
    def contents(self, turn_id: str) -> TurnContents | None:
        """A turn's payload and steps."""

    @abstractmethod
    def news(self, conversation_ids: Sequence[str], steps: Mapping[str, str]) -> dict[str, str]:
        """In one round trip, by id: the versions of these heads, and those of the steps that exist.

        ``steps`` has each step's turn, by the step's id.
        """

    @abstractmethod
    def find(self, turn_ids: Sequence[str]) -> list[Turn]:
        """Those of these turns that exist, in this order, in whichever conversations."""

    @abstractmethod
    def due_heads(
        self, scopes: Sequence[Scope], limit: int | None, within: float, without: Collection[str]
    ) -> list[Due]:
        """The heads that are due ``within`` so long, earliest first, but for these tenants'."""

    def due(
        self, scopes: Sequence[Scope], limit: int | None = None, *, within: float = 0
    ) -> list[Conversation]:
        """The conversations of those heads."""
        return [each.conversation for each in self.due_heads(scopes, limit, within, ())]

    @abstractmethod
    def lines(self) -> Iterable[str]:
        """The lines in which any turn waits. Some may be of another key prefix, or empty."""

    @abstractmethod
    def in_line(self, line: str, limit: int, since: float = 0) -> list[Turn]:
        """The first turns of a line that arrived ``since`` that time, in their order of arrival."""

    @abstractmethod
    def busy(self, scope: Scope) -> Iterable[Conversation]:
        """The conversations that have unfinished turns."""

    @abstractmethod
    def unfinished(self, conversation: Conversation, limit: int | None = None) -> list[Turn]:
        """A conversation's queue, by position."""

    @abstractmethod
    def by_due_time(self, conversation: Conversation) -> list[Turn]:
        """A conversation's turns that have a ``due_at``, which its timers do, in that order."""

    @abstractmethod
    def failed(self, scope: Scope) -> Iterable[Turn]:
        """A channel's failed turns, in any order."""

    @abstractmethod
    def of_user(self, user_ref: str) -> Iterable[Turn]:
        """The turns with this ``user_ref`` or ``subject_ref``."""

    @abstractmethod
    def expired(self, batch_size: int) -> Iterable[list[Turn]]:
        """Batches of the failed turns that are past their expiry."""

    def census(self, scope: Scope, now: float) -> Census:
        """Count a channel's turns. A store that can do so without reading them all overrides it."""
        turns = [turn for each in self.busy(scope) for turn in self.unfinished(each)]
        waiting = [turn.queued_at for turn in turns if turn.status != "running"]
        dead = [t.conversation.id for t in turns if t.lease_until and t.lease_until <= now]
        failed = sum(not turn.is_expired(now) for turn in self.failed(scope))
        running = len(turns) - len(waiting) - len(dead)
        return Census(len(waiting), min(waiting, default=None), running, failed, dead)

    def users_transaction(self, turn_id: str) -> AbstractContextManager[Callable[[Fence], None]]:
        """A transaction on ``using`` for a user's writes. It gives the call that adds a step.

        It raises ``TransactionLost`` where it can be run again.
        """
        raise NotImplementedError(f"{type(self).__name__} is not in a Django database.")

    def transact(
        self,
        conversation: Conversation,
        decide: Decide[T],
        turn_id: str = "",
        action_id: str = "",
    ) -> T:
        """Load, decide and commit, again and again until nobody came between."""
        return CompareAndSwap(self, conversation, decide, turn_id, action_id).run()

    def mark_changed(self, conversation: Conversation) -> None:
        """Give the head a new version, so that those who watch it read the conversation again."""
        self.transact(conversation, lambda snapshot: (None, change(snapshot)))

    def contended(self, conversation: Conversation, try_again: Callable[[], T]) -> T:
        """Try again after a lost race. A store that can make rivals queue does so here."""
        sleep(random.uniform(0, 0.004))
        return try_again()

    def sweep(self, batch_size: int, dry_run: bool) -> Iterator[int]:
        """Remove expired failed turns, each through its head, since a retry may race for it."""

        def remove(snapshot: Snapshot) -> tuple[bool, Change | None]:
            turn = snapshot.turn
            if turn is None or not turn.is_expired(snapshot.clock):
                return False, None
            return True, change(snapshot, forget=[turn])

        for batch in self.expired(batch_size):
            yield sum(dry_run or self.transact(t.conversation, remove, t.id) for t in batch)


class _Settled(NamedTuple, Generic[T]):
    result: T


class CompareAndSwap(Generic[T]):
    """One change to a conversation. Run again after ``StoreUnavailable``, it still commits once."""

    def __init__(
        self,
        turns: TurnStorage,
        conversation: Conversation,
        decide: Decide[T],
        turn_id: str = "",
        action_id: str = "",
        *,
        durable: bool = False,
    ) -> None:
        """With ``durable``, it reads through ``load_durable``."""
        self._turns, self._conversation, self._decide = turns, conversation, decide
        self._load = turns.load_durable if durable else turns.load
        self._ids = turn_id, action_id
        self._unconfirmed: list[tuple[Head, T]] = []

    def run(self, earlier: Snapshot | None = None, patience: float = PATIENCE) -> T:
        """What ``decide`` said of the snapshot that held.

        An ``earlier`` snapshot saves the first load, but only a commit proves it current.
        """
        try:
            return persistently(partial(self._settle, iter([earlier])), patience)
        except StoreUnavailable as error:
            if not self._unconfirmed:
                raise
            raise CommitUnknown(error, self._unconfirmed[-1][1]) from error

    def _settle(self, unused: Iterator[Snapshot | None]) -> T:
        earlier = next(unused, None)
        settled = (earlier and self._try_once(earlier)) or self._try_once()
        for _ in range(_MAX_RACES):
            if settled := settled or self._turns.contended(self._conversation, self._try_once):
                return settled.result
        raise StoreUnavailable(
            f"The store refused {_MAX_RACES} writes to one conversation in a row."
        )

    def _try_once(self, given: Snapshot | None = None) -> _Settled[T] | None:
        snapshot = given or self._load(self._conversation, *self._ids)
        for head, result in self._unconfirmed:
            if snapshot.head.descends_from(head):
                return _Settled(result)
        if not given and bool(snapshot.head.unfinished) != bool(snapshot.front):
            damage.report(f"A record of conversation {self._conversation.id} is missing")
            self._turns.commit(
                snapshot, recount(snapshot, self._turns.unfinished(self._conversation))
            )
            return None
        result, writes = self._decide(snapshot)
        if writes is None:
            return None if given else _Settled(result)
        if not snapshot.head.version and (snapshot.turn or snapshot.action):
            # A rival could make a head, decide this action, and have the head swept, all
            # before we commit. We would still find no head, and decide it a second time.
            self._turns.commit(snapshot, change(snapshot))
            return None
        self._unconfirmed.append((writes.head, result))
        if self._turns.commit(snapshot, writes):
            return _Settled(result)
        self._unconfirmed.pop()
        return None
