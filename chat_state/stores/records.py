"""What a channel keeps in a store. Times are Unix seconds on the store's clock.

Ids and refs are digests with the store's key prefix in them, so no two channels or prefixes
share one. Redis and the default storage keep these tuples as JSON arrays: a new field goes at
the end, with a default.
"""

from time import monotonic
from typing import Literal, NamedTuple

from chat_state.stores.ids import digest

Status = Literal["waiting", "held", "running", "failed"]
"""``held`` is a follow-up that runs only if the turns before it leave a subscription."""


class Scope(NamedTuple):
    """One channel under one key prefix."""

    id: str
    channel: str

    @classmethod
    def of(cls, key_prefix: str, channel: str) -> "Scope":
        return cls(digest(key_prefix, "channel", channel), channel)

    def conversation(self, key: str) -> "Conversation":
        return Conversation(digest(self.id, "conversation", key), self.id, self.channel, key)

    def user_ref(self, user_id: str | None) -> str:
        return "" if user_id is None else digest(self.id, "user", user_id)


class Conversation(NamedTuple):
    id: str
    scope: str
    channel: str
    key: str


class Head(NamedTuple):
    """The summary of a conversation's turns. It may be removed once idle and expired."""

    version: str = ""
    last: int = 0
    unfinished: int = 0
    waiting: int = 0
    expires_at: float = 0.0


class Turn(NamedTuple):
    conversation: Conversation
    id: str
    status: Status
    position: int | None = None
    """Its place in the conversation. None once failed."""
    due_at: float | None = None
    """When it may be claimed: at once if waiting, at the end of the lease if running."""
    owner: str = ""
    attempt: int = 0
    deaths: int = 0
    needs_operator: bool = False
    is_click: bool = False
    dedup_ttl: float = 0.0
    user_ref: str = ""
    subject_ref: str = ""
    """For a click: the user whose action it is, and whose data the turn therefore holds."""
    queued_at: float = 0.0
    started_at: float | None = None
    failed_at: float | None = None
    expires_at: float | None = None
    error: str = ""

    def is_expired(self, clock: float) -> bool:
        return self.expires_at is not None and self.expires_at <= clock


class TurnContents(NamedTuple):
    payload: str
    steps: dict[str, str]


class Step(NamedTuple):
    id: str
    value: str


class Fence(NamedTuple):
    """Makes a write depend on a live lease, and records ``step`` along with it."""

    turn_id: str
    owner: str
    step: Step | None = None


class StoredAction(NamedTuple):
    conversation: Conversation
    id: str
    name: str
    terms: str
    user_ref: str
    created_at: float = 0.0
    expires_at: float = 0.0
    choice: str = ""
    decided_by: str = ""
    decider_ref: str = ""
    decided_at: float | None = None


class Entry(NamedTuple):
    conversation: Conversation
    user_id: str
    user_ref: str
    role: str
    platform: str
    text: str
    created_at: float = 0.0
    position: int = 0
    """Where the next page of the same query starts from."""


class EntryQuery(NamedTuple):
    scope: Scope
    user_id: str
    conversation: Conversation | None
    max_age: float | None
    newest_first: bool


class View(NamedTuple):
    """All that a decision about a conversation needs, whatever the length of its queue."""

    conversation: Conversation
    clock: float
    """The store's time when it was read. Only this may be used to call a lease expired."""
    read_at: float
    head: Head
    subscribed: bool = False
    finished: bool = False
    """Whether the turn that was asked for has a live receipt."""
    turn: Turn | None = None
    front: Turn | None = None
    """The unfinished turn with the lowest position."""
    soonest: Turn | None = None
    """The unfinished turn with the lowest ``due_at``."""
    action: StoredAction | None = None

    def now(self) -> float:
        return self.clock + monotonic() - self.read_at


class Change(NamedTuple):
    """Writes to one conversation that happen together or not at all."""

    head: Head
    added: Turn | None = None
    payload: str = ""
    updated: Turn | None = None
    """Never together with ``added``."""
    removed: Turn | None = None
    receipt_until: float | None = None
    """Remember ``removed`` as finished until then."""
    action: StoredAction | None = None
    """Saves the decision and the expiry of an action, if it still exists."""
