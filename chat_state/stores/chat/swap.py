"""The one way to change a conversation's turns: load, decide, and compare and swap its head."""

from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

from chat_state.exceptions import StoreUnavailable
from chat_state.stores import damage
from chat_state.stores.changes import change, recount
from chat_state.stores.outages import retry_on_outage
from chat_state.stores.records import Change, Conversation, Head, Snapshot, Turn

T = TypeVar("T")
Decide = Callable[[Snapshot], tuple[T, Change | None]]

# Each lost race is someone else's progress, so only a broken store keeps one caller out so long.
_MAX_RACES = 5000
# Enough for a few new connections, and short enough for a webhook to answer with its error.
PATIENCE = 0.5


class CommitUnknown(StoreUnavailable):
    """The store went away before it confirmed a commit. ``result`` holds if the commit was made."""

    def __init__(self, cause: StoreUnavailable, result: object) -> None:
        super().__init__(*cause.args)
        self.result = result

    def __reduce__(self) -> tuple[type[StoreUnavailable], tuple[object, ...]]:
        return StoreUnavailable, self.args


class _Turns(Protocol):
    def load(
        self, conversation: Conversation, turn_id: str, action_id: str, *, durable: bool
    ) -> Snapshot: ...

    def commit(self, snapshot: Snapshot, change: Change) -> bool: ...

    def contended(self, conversation: Conversation, try_again: Callable[[], T]) -> T: ...

    def unfinished(self, conversation: Conversation) -> list[Turn]: ...


class _Settled(NamedTuple, Generic[T]):
    result: T


class CompareAndSwap(Generic[T]):
    """One change to a conversation. Run again after ``StoreUnavailable``, it still commits once."""

    def __init__(
        self,
        turns: _Turns,
        conversation: Conversation,
        decide: Decide[T],
        turn_id: str = "",
        action_id: str = "",
        *,
        durable: bool = False,
    ) -> None:
        """``durable`` is passed to ``TurnStorage.load``."""
        self._turns, self._conversation, self._decide = turns, conversation, decide
        self._ids, self._durable = (turn_id, action_id), durable
        self._earlier: Snapshot | None = None
        self._unconfirmed: list[tuple[Head, T]] = []

    def run(self, earlier: Snapshot | None = None, patience: float = PATIENCE) -> T:
        """Load, decide and commit until no rival comes between, and return ``decide``'s result.

        An ``earlier`` snapshot saves the first load, but only a commit proves it current.
        """
        self._earlier = earlier
        try:
            return retry_on_outage(self._settle, patience)
        except StoreUnavailable as error:
            if not self._unconfirmed:
                raise
            raise CommitUnknown(error, self._unconfirmed[-1][1]) from error

    def _settle(self) -> T:
        earlier, self._earlier = self._earlier, None
        settled = (earlier and self._try_once(earlier)) or self._try_once()
        for _ in range(_MAX_RACES):
            if settled := settled or self._turns.contended(self._conversation, self._try_once):
                return settled.result
        raise StoreUnavailable(
            f"The store refused {_MAX_RACES} writes to one conversation in a row."
        )

    def _try_once(self, given: Snapshot | None = None) -> _Settled[T] | None:
        snapshot = given or self._turns.load(self._conversation, *self._ids, durable=self._durable)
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
