"""The narrow interfaces behind lists, queues and channels. Each method is one atomic step.

``defaults`` builds them on a store's eleven methods; the database and Redis stores have their
own. Values are JSON text here, and arguments have been checked. A method that takes a
``Fence`` writes nothing and raises ``LeaseLost`` unless that lease is live.
"""

import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple, TypeVar

from chat_state.exceptions import LeaseLost, StoreUnavailable
from chat_state.stores.changes import change
from chat_state.stores.records import (
    Change,
    Conversation,
    Entry,
    EntryQuery,
    Fence,
    Scope,
    StoredAction,
    Turn,
    TurnContents,
    View,
)

T = TypeVar("T")
SequenceKind = Literal["list", "queue"]
Decision = Callable[[View], tuple[T, Change | None]]

# Each lost race is someone else's progress, so only a broken store keeps one caller out so long.
_MAX_RACES = 5000


def lease_lost(fence: Fence) -> LeaseLost:
    return LeaseLost(
        f"Turn {fence.turn_id} no longer holds its lease, so nothing was written. "
        "Let this error end the handler."
    )


class SequenceStorage(ABC):
    @abstractmethod
    def push(
        self,
        kind: SequenceKind,
        key: str,
        value: str,
        *,
        cap: int | None,
        evict: bool,
        ttl: float | None = None,
    ) -> tuple[bool, int]:
        """Append, and return whether it was stored and the length. If full, evict or refuse."""

    @abstractmethod
    def slice(self, key: str, start: int, stop: int) -> str:
        """``list[start:stop]``, joined by commas."""

    @abstractmethod
    def trim(self, key: str, length: int) -> None:
        """Keep the newest items of a list. With none left, its expiry goes too."""

    @abstractmethod
    def pop(self, key: str) -> str | None: ...

    @abstractmethod
    def depth(self, key: str) -> int: ...


class TurnStorage(ABC):
    """Turns change by compare-and-swap on their conversation's head."""

    @abstractmethod
    def load(self, conversation: Conversation, turn_id: str = "", action_id: str = "") -> View: ...

    @abstractmethod
    def commit(self, view: View, change: Change) -> bool:
        """Apply ``change`` if the head still has the version in ``view``."""

    @abstractmethod
    def renew(self, fence: Fence, ttl: float) -> None:
        """Make the lease end ``ttl`` from now. The head's version stays as it is."""

    @abstractmethod
    def contents(self, turn_id: str) -> TurnContents | None: ...

    @abstractmethod
    def find(self, turn_id: str) -> Turn | None: ...

    @abstractmethod
    def busy(self, scope: Scope) -> Iterable[Conversation]:
        """The conversations that have unfinished turns."""

    @abstractmethod
    def unfinished(self, conversation: Conversation) -> Iterable[Turn]: ...

    @abstractmethod
    def failed(self, scope: Scope) -> Iterable[Turn]: ...

    @abstractmethod
    def of_user(self, user_ref: str) -> Iterable[Turn]:
        """The turns with this ``user_ref`` or ``subject_ref``."""

    @abstractmethod
    def expired(self, batch_size: int) -> Iterable[list[Turn]]:
        """Batches of the failed turns that are past their expiry."""

    def transact(
        self,
        conversation: Conversation,
        decide: Decision[T],
        turn_id: str = "",
        action_id: str = "",
        view: View | None = None,
    ) -> T:
        """Load, decide and commit, again and again until nobody came between.

        A ``view`` from earlier saves the first load, but only a commit proves it current.
        """

        def attempt(earlier: View | None = None) -> list[T]:
            """The result, or nothing if the race was lost."""
            view = earlier or self.load(conversation, turn_id, action_id)
            result, writes = decide(view)
            if writes is None:
                return [] if earlier else [result]
            if not view.head.version and (view.turn or view.action):
                # "No head" can come true twice, so it cannot vouch for a record that we read.
                self.commit(view, change(view))
                return []
            return [result] if self.commit(view, writes) else []

        done = (view and attempt(view)) or attempt()
        for _ in range(_MAX_RACES):
            if done := done or self.contended(conversation, attempt):
                return done[0]
        raise StoreUnavailable(
            f"The store refused {_MAX_RACES} writes to one conversation in a row."
        )

    def contended(self, conversation: Conversation, attempt: Callable[[], T]) -> T:
        """Try again after a lost race. A store that can make rivals queue does so here."""
        time.sleep(random.uniform(0, 0.004))
        return attempt()

    def sweep(self, batch_size: int, dry_run: bool) -> Iterator[int]:
        """Remove expired failed turns, each through its head, since a retry may race for it."""

        def remove(view: View) -> tuple[bool, Change | None]:
            turn = view.turn
            if turn is None or not turn.is_expired(view.clock):
                return False, None
            return True, change(view, remove=turn)

        for batch in self.expired(batch_size):
            yield sum(dry_run or self.transact(t.conversation, remove, t.id) for t in batch)


class ThreadStorage(ABC):
    @abstractmethod
    def state(self, conversation: Conversation) -> str | None: ...

    @abstractmethod
    def save_state(
        self, fence: Fence | None, conversation: Conversation, value: str | None, seen: str | None
    ) -> bool:
        """Replace the state, unless ``seen`` is given and is not the stored one's ``state_tag``."""

    @abstractmethod
    def is_subscribed(self, conversation: Conversation) -> bool: ...

    @abstractmethod
    def set_subscribed(self, fence: Fence | None, conversation: Conversation, on: bool) -> None: ...


class ActionStorage(ABC):
    """``TurnStorage`` reads and decides actions, in the step that records the click."""

    @abstractmethod
    def add(self, fence: Fence | None, action: StoredAction, ttl: float) -> None:
        """Store an undecided action. The store sets its times."""

    @abstractmethod
    def of_user(self, user_ref: str) -> Iterable[StoredAction]:
        """The live actions with this ``user_ref`` or ``decider_ref``."""

    @abstractmethod
    def erase(self, user_ref: str) -> int:
        """Delete the user's actions, and take their name off those that they decided."""


class TranscriptStorage(ABC):
    @abstractmethod
    def append(self, fence: Fence | None, entry: Entry, ttl: float | None, cap: int | None) -> None:
        """Add an entry, and delete all but the user's newest ``cap``. The store sets its time."""

    @abstractmethod
    def page(self, query: EntryQuery, past: int | None, limit: int) -> list[Entry]:
        """The next live entries after position ``past``. Fewer than ``limit`` is the end."""

    @abstractmethod
    def delete(self, user_ref: str) -> int: ...

    @abstractmethod
    def sweep_older(
        self, scope: Scope, max_age: float, batch_size: int, dry_run: bool
    ) -> Iterator[int]:
        """Delete entries older than ``max_age`` that have not expired by themselves."""


class JobStorage(ABC):
    @abstractmethod
    def mark(self, job: str) -> None: ...

    @abstractmethod
    def last_runs(self) -> dict[str, float]: ...


class Storage(NamedTuple):
    sequences: SequenceStorage
    turns: TurnStorage
    threads: ThreadStorage
    actions: ActionStorage
    transcripts: TranscriptStorage
    jobs: JobStorage
