"""The narrow interfaces behind lists, queues and channels. Each method is one atomic step.

``defaults`` builds them on a store's eleven methods; the database and Redis stores have their
own. Values are JSON text here, and arguments have been checked. A method that takes a
``Fence`` writes nothing and raises ``LeaseLost`` unless that lease is live. It writes nothing and
raises ``StepRecorded`` if the fence's step is there already.
"""

import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, TypeVar

from chat_state.exceptions import LeaseLost, StoreUnavailable
from chat_state.stores.changes import change
from chat_state.stores.records import (
    Census,
    Change,
    Conversation,
    Entry,
    EntryQuery,
    Fence,
    Scope,
    Snapshot,
    StoredAction,
    Turn,
    TurnContents,
)
from chat_state.stores.transaction import Decision, Transaction

T = TypeVar("T")
SequenceKind = Literal["list", "queue"]


class StepRecorded(Exception):
    """The write was made before, along with its step, so it was not made again."""


class TransactionLost(StoreUnavailable):
    """A user's transaction lost its connection. It has either rolled back or committed."""


def lease_lost(fence: Fence) -> LeaseLost:
    """The error for a write that this fence has stopped."""
    return LeaseLost(
        f"Turn {fence.turn_id} no longer holds its lease, so nothing was written. "
        "Let this error end the handler."
    )


class SequenceStorage(ABC):
    """Lists and queues."""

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
    def pop(self, key: str) -> str | None:
        """Take the oldest item of a queue."""

    @abstractmethod
    def depth(self, key: str) -> int:
        """The length of a queue."""


class TurnStorage(ABC):
    """Turns change by compare-and-swap on their conversation's head."""

    using: str | None = None
    """The Django database that has the turns, if they are in one."""

    @abstractmethod
    def load(self, conversation: Conversation, turn_id: str = "", action_id: str = "") -> Snapshot:
        """The conversation at one moment, with the turn and the action that have these ids."""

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

    def reconnect(self) -> None:  # noqa: B027  # Only a store that keeps connections needs it.
        """Have the next call use a new connection: the last one has gone silent."""

    @abstractmethod
    def contents(self, turn_id: str) -> TurnContents | None:
        """A turn's payload and steps."""

    @abstractmethod
    def find(self, turn_ids: Sequence[str]) -> list[Turn]:
        """Those of these turns that exist, in this order, in whichever conversations."""

    @abstractmethod
    def due(
        self, scopes: Sequence[Scope], limit: int | None = None, *, within: float = 0
    ) -> list[Conversation]:
        """The conversations whose head is due ``within`` so long, earliest first, by an index."""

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
        decide: Decision[T],
        turn_id: str = "",
        action_id: str = "",
        earlier: Snapshot | None = None,
    ) -> T:
        """Load, decide and commit, again and again until nobody came between.

        An ``earlier`` snapshot saves the first load, but only a commit proves it current.
        """
        return Transaction(self, conversation, decide, turn_id, action_id).run(earlier)

    def contended(self, conversation: Conversation, try_again: Callable[[], T]) -> T:
        """Try again after a lost race. A store that can make rivals queue does so here."""
        time.sleep(random.uniform(0, 0.004))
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


class ThreadStorage(ABC):
    """A conversation's state and subscription."""

    @abstractmethod
    def state(self, conversation: Conversation) -> str | None:
        """The stored state, if there is one."""

    @abstractmethod
    def save_state(
        self, fence: Fence | None, conversation: Conversation, value: str | None, seen: str | None
    ) -> bool:
        """Replace the state, unless ``seen`` is given and is not the stored one's ``state_tag``.

        A refused write records no step.
        """

    @abstractmethod
    def is_subscribed(self, conversation: Conversation) -> bool:
        """Whether the conversation's channel is subscribed to it."""

    @abstractmethod
    def set_subscribed(self, fence: Fence | None, conversation: Conversation, on: bool) -> None:
        """Subscribe or unsubscribe."""

    @abstractmethod
    def touch(self, conversation: Conversation) -> None:
        """Note that its state and subscription are in use. Making one of them does so too."""

    @abstractmethod
    def conversations(self, scope: Scope, idle_for: float = 0) -> Iterable[str]:
        """The keys with a state or subscription that is untouched for so long. They may repeat."""

    @abstractmethod
    def erase_conversation(
        self, conversation: Conversation, idle_for: float = 0
    ) -> tuple[int, int]:
        """Delete the state and the subscription, if untouched for so long, and count each."""


class ActionStorage(ABC):
    """``TurnStorage`` reads and decides actions, in the step that records the click."""

    @abstractmethod
    def add(self, fence: Fence | None, action: StoredAction, ttl: float) -> None:
        """Store an undecided action. The store sets its times."""

    @abstractmethod
    def of_user(self, user_ref: str) -> Iterable[StoredAction]:
        """The live actions with this ``user_ref`` or ``decider_ref``."""

    @abstractmethod
    def containing(self, scope: Scope, text: str) -> Iterable[StoredAction]:
        """A channel's actions whose terms have this text, and perhaps others. It needs no index."""

    @abstractmethod
    def erase(self, user_ref: str) -> int:
        """Delete the user's actions, and take their name off those that they decided."""

    @abstractmethod
    def conversations(self, scope: Scope) -> Iterable[str]:
        """The keys of the conversations that have actions. They may repeat."""

    @abstractmethod
    def erase_conversation(self, conversation: Conversation) -> int:
        """Delete a conversation's actions, and count them."""


class TranscriptStorage(ABC):
    """Each user's entries, in the order in which they were appended."""

    @abstractmethod
    def append(self, fence: Fence | None, entry: Entry, ttl: float | None, cap: int | None) -> None:
        """Add an entry, and delete all but the user's newest ``cap``. The store sets its time."""

    @abstractmethod
    def page(self, query: EntryQuery, past: int | None, limit: int) -> list[Entry]:
        """The next live entries after position ``past``. Fewer than ``limit`` is the end."""

    @abstractmethod
    def replace(self, fence: Fence | None, entry: Entry) -> None:
        """Rewrite an entry where it is, if it is still there. Its times stay.

        It is found by its ``step_id``, and by the ``position`` from a query of all conversations.
        """

    @abstractmethod
    def remove(self, fence: Fence | None, entry: Entry) -> None:
        """Delete an entry, which is found as in ``replace``."""

    @abstractmethod
    def delete(self, user_ref: str) -> int:
        """Delete all of a user's entries, and count them."""

    @abstractmethod
    def conversations(self, scope: Scope) -> Iterable[str]:
        """The keys of the conversations that have entries. They may repeat."""

    @abstractmethod
    def erase_conversation(self, conversation: Conversation) -> int:
        """Delete everyone's entries in a conversation, and count them."""

    @abstractmethod
    def sweep_older(
        self, scope: Scope, max_age: float, batch_size: int, dry_run: bool
    ) -> Iterator[int]:
        """Delete entries older than ``max_age`` that have not expired by themselves."""


class JobStorage(ABC):
    """When each periodic job last ran."""

    @abstractmethod
    def mark(self, job: str) -> None:
        """Note that the job runs now."""

    @abstractmethod
    def last_runs(self) -> dict[str, float]:
        """The time of each job's last mark."""


class Storage(NamedTuple):
    """One store's implementation of each interface."""

    sequences: SequenceStorage
    turns: TurnStorage
    threads: ThreadStorage
    actions: ActionStorage
    transcripts: TranscriptStorage
    jobs: JobStorage
