"""The narrow interfaces behind lists, queues and channels. Each method is one atomic step.

``defaults`` builds them on a store's eleven methods; the database and Redis stores have their
own. Values are JSON text here, and arguments have been checked. A method that takes a
``Fence`` writes nothing and raises ``LeaseLost`` unless that lease is live. It writes nothing and
raises ``StepRecorded`` if the fence's step is there already. The turns' interface is in
``turn_storage``.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from chat_state.exceptions import LeaseLost
from chat_state.stores.blocking import MayBlock
from chat_state.stores.conversion import Conversion
from chat_state.stores.records import Conversation, Entry, EntryQuery, Fence, Scope, StoredAction
from chat_state.stores.turn_storage import TurnStorage

SequenceKind = Literal["list", "queue"]
Rewrite = Callable[[str], str]
"""From stored content to what it is to be. It gives the same text where nothing changes."""
Pushed = tuple[bool, int]
# Small enough that a page of the largest entries still fits in memory.
PAGE = 200


class StepRecorded(Exception):
    """The write was made before, along with its step, so it was not made again."""


def lease_lost(fence: Fence) -> LeaseLost:
    """The error for a write that this fence has stopped."""
    return LeaseLost(
        f"Turn {fence.turn_id} no longer holds its lease, so nothing was written. "
        "Let this error end the handler."
    )


class Bounds(NamedTuple):
    cap: int | None
    evict: bool
    """Whether a full sequence drops its oldest item, or refuses the new one."""
    ttl: float | None = None


class SequenceStorage(MayBlock, ABC):
    """Lists and queues."""

    @abstractmethod
    def push(self, kind: SequenceKind, key: str, value: str, bounds: Bounds) -> Pushed:
        """Append, and return whether it was stored and the length."""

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


class ThreadStorage(MayBlock, ABC):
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


class ActionStorage(MayBlock, ABC):
    """``TurnStorage`` reads and decides actions, in the step that records the click."""

    @abstractmethod
    def add(self, fence: Fence | None, action: StoredAction, ttl: float) -> None:
        """Store an undecided action. The store sets its times."""

    @abstractmethod
    def of_user(self, user_ref: str) -> Iterable[StoredAction]:
        """The live actions with this ``user_ref`` or ``decider_ref``."""

    @abstractmethod
    def open_in(self, conversation: Conversation) -> Iterable[StoredAction]:
        """Its live actions that are undecided."""

    @abstractmethod
    def containing(self, scope: Scope, text: str) -> Iterable[StoredAction]:
        """A channel's actions whose terms have this text, and perhaps others. It needs no index."""

    @abstractmethod
    def erase(self, user_ref: str) -> int:
        """Delete the user's actions, and take their name off those that they decided."""

    def conversations(self, scope: Scope) -> Iterable[str]:
        """The keys of the conversations that have actions. They may repeat."""
        return (action.conversation.key for action in self.containing(scope, ""))

    @abstractmethod
    def erase_conversation(self, conversation: Conversation) -> int:
        """Delete a conversation's actions, and count them."""


class TranscriptStorage(MayBlock, ABC):
    """Each user's entries, in the order in which they were appended."""

    @abstractmethod
    def append(self, fence: Fence | None, entry: Entry, ttl: float | None, cap: int | None) -> None:
        """Add an entry, and delete all but the user's newest ``cap``. The store sets its time."""

    @abstractmethod
    def page(self, query: EntryQuery, past: int | None, limit: int) -> list[Entry]:
        """The next live entries after position ``past``. Fewer than ``limit`` is the end."""

    def find(self, query: EntryQuery, page_size: int = PAGE) -> Iterator[Entry]:
        """All that a query finds, a page at a time."""
        past, page_size = None, max(1, min(page_size, PAGE))
        while True:
            yield from (page := self.page(query, past, page_size))
            if len(page) < page_size:
                return
            past = page[-1].position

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


class JobStorage(MayBlock, ABC):
    """When each periodic job last ran."""

    @abstractmethod
    def mark(self, job: str) -> None:
        """Note that the job runs now."""

    @abstractmethod
    def last_runs(self) -> dict[str, float]:
        """The time of each job's last mark."""


class OutboxStorage(MayBlock, ABC):
    """Changes that are written in the caller's own transaction, and applied once that commits."""

    @abstractmethod
    def add(self, scope: Scope, value: str) -> int:
        """Write it on the caller's connection, and give its number."""

    @abstractmethod
    def committed(self, scopes: Sequence[Scope]) -> Iterator[tuple[int, str]]:
        """The number and the scope's id of each that is left, in their order."""

    @abstractmethod
    def take(self, number: int, apply: Callable[[str], object]) -> None:
        """Unless it is gone: remove it, in one transaction with what ``apply`` stores."""


class Storage(NamedTuple):
    """One store's implementation of each interface."""

    sequences: SequenceStorage
    turns: TurnStorage
    threads: ThreadStorage
    actions: ActionStorage
    transcripts: TranscriptStorage
    jobs: JobStorage
    conversion: Conversion = Conversion()
    outbox: OutboxStorage | None = None
    """Only a store in a Django database has one."""
