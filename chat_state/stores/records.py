"""What a channel keeps in a store. Times are Unix seconds on the store's clock.

Ids and refs are digests with the store's key prefix in them, so no two channels or prefixes
share one. ``kinds`` declares how each record is stored.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from time import monotonic
from types import MappingProxyType
from typing import Any, Final, Literal, NamedTuple
from urllib.parse import quote

from chat_state.stores.ids import digest, nonce

Status = Literal["waiting", "held", "running", "failed", "pending", "merged", "backup"]
"""A timer is ``pending`` until it fires. A ``merged`` message is answered by another's turn. A
``backup`` is a timer that an unfinished turn has replaced or removed, and may have to put back."""
AWAITS_SUBSCRIPTION: Final = "held"
"""The status of a follow-up that runs only if the turns before it leave a subscription."""

STAFF_AHEAD_BY = 2**40
"""The turns of staff call no handler, so they need not wait for one that is slow or is retrying.
Their positions are this much lower, which keeps their own order."""

EMPTY: Mapping[str, Any] = MappingProxyType({})

# Sixteen commits. After more, a claim whose reply was lost waits for its lease to end.
TRAIL_LENGTH = 16 * 9


WEB = "web:"
"""How the keys of web chats start."""


def web_key(actor: str, chat: str) -> str:
    """The key of one actor's web chat. The actor is quoted, so the second colon always ends it."""
    return f"{WEB}{quote(actor, safe='')}:{chat}"


class Scope(NamedTuple):
    """One channel under one key prefix."""

    id: str
    channel: str

    @classmethod
    @lru_cache(maxsize=1024)
    def of(cls, key_prefix: str, channel: str) -> "Scope":
        return cls(digest(key_prefix, "channel", channel), channel)

    def conversation(self, key: str) -> "Conversation":
        return Conversation(digest(self.id, "conversation", key), self.id, self.channel, key)

    def web_ref(self, actor: str) -> str:
        """The ``Conversation.web_ref`` of this actor's web chats."""
        return self.conversation(web_key(actor, "any")).web_ref

    def user_ref(self, user_id: str | None) -> str:
        """The digest by which a user's records are found. Empty for no user."""
        return "" if user_id is None else digest(self.id, "user", user_id)

    def tenant_ref(self, tenant: str) -> str:
        return digest(self.id, "tenant", tenant)

    def actor_ref(self, actor: str) -> str:
        """The digest that finds the actions which an actor may click."""
        return digest(self.id, "allowed actor", actor)

    def outage_queue(self, service: str = "") -> str:
        """The wait queue for an outage of this service. A tenant's queue is its ``tenant_ref``."""
        return digest(self.id, "outage", service) if service else self.id

    def suspects_queue(self, group: int) -> str:
        """The wait queue for one group of suspects: turns that have lost two workers."""
        return digest(self.id, "suspects", str(group))


class Conversation(NamedTuple):
    """A conversation's id, with the names that it was made from."""

    id: str
    scope: str
    channel: str
    key: str

    @property
    def in_scope(self) -> Scope:
        return Scope(self.scope, self.channel)

    def owner_ref(self, user_id: str | None) -> str:
        """The ``user_ref`` of an entry. An entry with no user belongs to its conversation."""
        return self.in_scope.user_ref(user_id) if user_id else digest(self.id, "no user")

    @property
    def web_ref(self) -> str:
        """A digest that all of one actor's web chats share. Empty for any other conversation."""
        _, actor, *name = self.key.split(":", 2) if self.key.startswith(WEB) else ("", "")
        return digest(self.scope, "web chats", actor) if name else ""

    def turn_id(self, platform: str, event_id: str) -> str:
        """The id of the turn that handles an event."""
        return digest(self.id, platform, event_id)


class Head(NamedTuple):
    """The summary of a conversation's turns. It may be removed once idle and expired."""

    version: str = ""
    last: int = 0
    """No turn's ``own_position`` is higher. It grows with each turn that is put into the queue."""
    unfinished: int = 0
    waiting: int = 0
    expires_at: float = 0.0
    due_at: float | None = None
    """No turn can be claimed before this. It may be early, as after a renewal, but never late."""
    timers: int = 0
    timer_at: float | None = None
    """No timer is due before this. Like ``due_at``, it may be early."""
    woken_for: float | None = None
    """The time of the last wake that the delivery was asked to put off."""
    tenant_ref: str = ""
    """The tenant of the next turn, as far as that was known. It only guides who is served first."""
    early_edits: str = ""
    """Space-separated ids of the turns whose messages were edited before they arrived."""
    trail: str = ""
    """The last few versions, by which a commit whose reply was lost can tell that it was made."""
    staff_ref: str = ""
    """A digest of the person who has taken the conversation over. The head then never expires."""

    def next_version(self, **changes: Any) -> "Head":
        version = nonce()
        trail = f"{version[:8]} {self.trail}"[:TRAIL_LENGTH]
        return self._replace(version=version, trail=trail, **changes)

    def descends_from(self, other: "Head") -> bool:
        """Whether ``other`` was committed, and is this head or one of the last few."""
        return other.version[:8] in self.trail


class Turn(NamedTuple):
    """An accepted event, from when it is recorded until its handler has returned."""

    conversation: Conversation
    id: str
    status: Status
    position: int | None = None
    """The turn's place in the conversation's queue. None if it is outside the queue."""
    ready_at: float | None = None
    """While it waits: the earliest time at which it may start."""
    lease_until: float | None = None
    """While it runs: when its lease ends, unless that is renewed."""
    owner: str = ""
    """While it runs: who holds its lease. For a backup: the id of the turn that keeps it."""
    attempt: int = 0
    """How often it has been claimed. ``deaths``, ``failures`` and ``releases`` say why."""
    deaths: int = 0
    """How many workers it has lost, since it was last queued."""
    blame: int = 0
    """The evidence that it caused those deaths. See ``engine/suspects.py``."""
    blame_if_killed: int = 0
    """While it runs: what the death of its present worker would add to ``blame``."""
    failures: int = 0
    """How many attempts have raised, since it arrived or an operator last retried it."""
    releases: int = 0
    """How many attempts an outage or an exit has cut short, since it was last queued."""
    needs_operator: bool = False
    kind: str = "message"
    dedup_ttl: float = 0.0
    user_ref: str = ""
    actor_ref: str = ""
    subject_ref: str = ""
    """For a click: the user whose action it is, and whose data the turn therefore holds."""
    arrived_at: float | None = None
    """When it was first queued, if it has been queued again since."""
    queued_at: float = 0.0
    started_at: float | None = None
    """When its latest attempt started. None if none has since it was last queued."""
    failed_at: float | None = None
    expires_at: float | None = None
    error: str = ""
    failure_reported: bool = False
    follow_ups: str = ""
    """While it is failed: space-separated ids of the follow-ups that wait for it."""
    merged: str = ""
    """Space-separated ids of the earlier messages that this turn answers too."""
    backups: str = ""
    """Space-separated ids of the timer backups that this turn keeps."""
    first_id: str = ""
    """The ``public_id`` of the interrupted turn that it has taken over from, if any."""
    has_own_step: bool = False
    """Whether its handler has completed a ``once`` step. Noted only where turns are interrupted."""
    has_acted: bool = False
    """For a click: whether what was decided has been done, so that a Stop would lose nothing."""
    fresh_from: int = 0
    """The first attempt after the last ``retry(fresh=True)``."""
    set_by: str = ""
    """For a timer: the id of the turn that set it."""
    backed_up_time: float | None = None
    """For a backup: its timer's ``ready_at``. Its own is None, so that it is never due."""
    tenant: str = ""
    """What ``identify_tenant`` gave, if anything."""
    wait_queue: str = ""
    """The wait queue that the turn is in: for an outage, for its tenant's cap, or as a suspect."""
    service: str = ""
    """The service that was down when the turn last met an outage."""
    parked_from: float | None = None
    """If the turn is parked in its wait queue: the earliest time at which it may be woken."""
    outage_since: float | None = None
    outage_tries: int = 0
    """How many attempts met an outage since it was last queued.

    The first did at ``outage_since``.
    """

    @property
    def public_id(self) -> str:
        """The ``turn_id`` that users see. An interruption does not change it."""
        return self.first_id or self.id

    @property
    def due_at(self) -> float | None:
        """From when a worker may claim it, as far as time goes."""
        return self.ready_at if self.lease_until is None else self.lease_until

    @property
    def own_position(self) -> int:
        """Its position, with ``STAFF_AHEAD_BY`` added back if that has been taken off."""
        position = self.position or 0
        is_ahead = position < -STAFF_AHEAD_BY // 2  # A timer's can be a little below zero.
        return position + STAFF_AHEAD_BY if is_ahead else position

    @property
    def arrival(self) -> float:
        """When its event was accepted."""
        return self.arrived_at or self.queued_at

    @property
    def is_requeued(self) -> bool:
        """Whether it had ended as failed, is queued again, and has not started since."""
        return bool(self.attempt) and self.started_at is None

    @property
    def tenant_ref(self) -> str:
        """A digest of the turn's tenant: by default its user, or else its conversation."""
        named = self.tenant and self.conversation.in_scope.tenant_ref(self.tenant)
        return named or self.subject_ref or self.user_ref or self.conversation.id

    @property
    def awaits_outage(self) -> bool:
        return self.wait_queue == self.conversation.in_scope.outage_queue(self.service)

    @property
    def dependent_ids(self) -> list[str]:
        return f"{self.merged} {self.follow_ups} {self.backups}".split()

    @property
    def message_count(self) -> int:
        return 1 + len(self.merged.split())

    def is_by_author_of(self, other: "Turn") -> bool:
        """Whether both turns are known to have the same actor, user and tenant."""
        author = self.actor_ref, self.user_ref, self.tenant
        return bool(self.actor_ref) and author == (other.actor_ref, other.user_ref, other.tenant)

    def has_lost_worker(self, clock: float) -> bool:
        """Whether it is running under a lease that has ended."""
        return self.lease_until is not None and self.lease_until <= clock

    def is_expired(self, clock: float) -> bool:
        """Whether it failed, and its retention has passed."""
        return self.expires_at is not None and self.expires_at <= clock


class Due(NamedTuple):
    """A head that is due."""

    at: float
    conversation: Conversation
    tenant_ref: str


class Census(NamedTuple):
    waiting: int
    first_queued_at: float | None
    """When the oldest waiting turn was queued."""
    running: int
    failed: int
    dead: list[str]
    """For each running turn whose lease has ended, its conversation's id."""


class TurnContents(NamedTuple):
    """The bulky parts of a turn, which only an attempt needs."""

    payload: str
    steps: dict[str, str]


class Step(NamedTuple):
    """Something that a turn has done, and that a rerun must not do again."""

    id: str
    value: str


class Chunk(NamedTuple):
    """One change to the draft of a turn's reply, for web pages."""

    id: str
    value: str


class FinishedEvent(NamedTuple):
    """The id of an event whose turn has finished. Until it expires, the event is a duplicate."""

    id: str
    expires_at: float


class TenantSlots(NamedTuple):
    """Which turns count towards one tenant's ``max_running_per_tenant``."""

    id: str
    version: str
    holders: str
    """JSON, which ``engine/slots.py`` reads."""
    expires_at: float = 0.0


class State(NamedTuple):
    """A conversation's state. The first four fields are those of ``Conversation``."""

    id: str
    scope: str
    channel: str
    key: str
    value: str
    tag: str
    """A random value that changes with each write of ``value``."""
    active_at: float | None = None
    """When it was made, or when its conversation last had a turn under ``state_retention``."""

    @property
    def where(self) -> Conversation:
        return Conversation(self.id, self.scope, self.channel, self.key)


class Subscription(NamedTuple):
    """A channel's subscription to a conversation. Its fields are as those of ``State``."""

    id: str
    scope: str
    channel: str
    key: str
    active_at: float | None = None

    @property
    def where(self) -> Conversation:
        return Conversation(self.id, self.scope, self.channel, self.key)


class StoredChat(NamedTuple):
    """A conversation's row in the list of chats, which have transcripts.

    The first four fields are those of ``Conversation``.
    """

    id: str
    scope: str
    channel: str
    key: str
    web_ref: str
    user_id: str = ""
    """The user of the first entry that had one. ``tenant`` is likewise the first that was given."""
    user_ref: str = ""
    tenant: str = ""
    title: str = ""
    """Empty unless someone has set one. The first message is read for the default."""
    created_at: float = 0.0
    updated_at: float = 0.0
    staff_since: float | None = None
    """When it came into the inbox, if it is there. It then stays, even with no entry."""
    staff_reason: str = ""
    assignee: str = ""

    @property
    def where(self) -> Conversation:
        return Conversation(self.id, self.scope, self.channel, self.key)


class StoredFile(NamedTuple):
    """A file that was sent to a web chat. It is kept while its message is."""

    conversation: Conversation
    id: str
    actor_ref: str
    name: str
    media_type: str
    size: int = 0
    path: str = ""
    """Its name in ``STORAGES["chat_state"]``. Empty if its bytes are pieces in this store."""
    secret: str = ""
    """The key that its bytes are encrypted with in that storage, if they are."""
    status: str = "saving"
    """"saving", then "saved", and at last "deleting"."""
    turn_id: str = ""
    """The turn of the last message that had this file. ``message_ref`` finds its entries."""
    message_ref: str = ""
    created_at: float = 0.0
    kept_until: float = 0.0
    """The file is kept until this time even with no message, since one may be about to come."""


class FilePiece(NamedTuple):
    """Some of a file's bytes, as a JSON string in base64."""

    id: str
    value: str


Level = Literal["channel", "tenant", "user"]


class UsageTotal(NamedTuple):
    """One day's usage of one model: by a whole channel, by a tenant, or by one of its users."""

    id: str
    scope: str
    level: Level
    day: float
    """The start of the day, in UTC."""
    model: str
    tenant: str = ""
    tenant_ref: str = ""
    user_id: str = ""
    user_ref: str = ""
    requests: int = 0
    estimated: int = 0
    """How many of the requests have an estimate. ``unpriced`` counts those with no price."""
    unpriced: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    nanodollars: int = 0
    expires_at: float | None = None


class Owner(NamedTuple):
    """Says that a conversation is one user's alone."""

    conversation: Conversation
    id: str
    user_ref: str


class AllowedActor(NamedTuple):
    """Says that an action's terms let this actor click, so that an erasure finds the action."""

    id: str
    action_id: str
    actor_ref: str


class JobRun(NamedTuple):
    """When a periodic job, or a conversion, last ran."""

    id: str
    job: str
    ran_at: float = 0.0


class OutboxItem(NamedTuple):
    """A row of the outbox. The backend only deletes these: ``Outbox`` adds them."""

    id: int
    scope: str


class Fence(NamedTuple):
    """Makes a write depend on a live lease, and records ``step`` along with it."""

    turn_id: str
    owner: str
    step: Step | Chunk | None = None


class StoredAction(NamedTuple):
    """A callback or an approval, and its decision if it has one."""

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
    staff_since: float | None = None
    """When it was made, if it waits for staff to decide it."""
    summary_in: str = ""
    """Its conversation's id, if its data may quote what was said before it."""


CHANGING_FIELDS = (
    *("expires_at", "terms", "staff_since", "summary_in"),
    *("choice", "decided_by", "decider_ref", "decided_at"),
)
"""The fields of a ``StoredAction`` that can change."""


class Entry(NamedTuple):
    """One line of a user's transcript."""

    conversation: Conversation
    user_id: str
    user_ref: str
    role: str
    platform: str
    text: str
    id: str = ""
    created_at: float = 0.0
    expires_at: float | None = None
    position: int = 0
    """The entry's order among its user's entries."""
    number: float = 0
    """The entry's order among everyone's entries in its conversation."""
    turn_id: str = ""
    step_id: str = ""
    """The step that appended it, by which a rerun of its turn knows it."""
    actor: str = ""
    data: str = ""
    """JSON, if it has any."""
    first_turn_id: str = ""
    """The ``first_id`` of its turn."""
    message_ref: str = ""
    """For a user's message: the ref by which an edit finds it. Its regenerations share it."""
    summary_in: str = ""
    """Its conversation's id, if its data holds an agent's summary of what came before it."""
    is_given_up: bool = False
    """Whether its turn was stopped or discarded."""
    score: int | None = None
    """For a reply: its reader's feedback, with ``comment``."""
    comment: str = ""
    rated_at: float | None = None


class EntryQuery(NamedTuple):
    scope: Scope
    user_id: str | None
    """None for everyone's in ``conversation``."""
    conversation: Conversation | None = None
    max_age: float | None = None
    newest_first: bool = True
    turn_id: str = ""
    """Only what was there when this turn first started, and the turn's own entries."""
    owner_ref: str = ""
    """In the place of ``user_id``: the ``user_ref`` of entries that have no user."""
    after: Entry | None = None
    """The last entry of the previous page."""

    @property
    def user_ref(self) -> str:
        """The digest by which the user's entries are found."""
        return self.owner_ref or self.scope.user_ref(self.user_id)


class Snapshot(NamedTuple):
    """All that a decision about a conversation needs, whatever the length of its queue."""

    conversation: Conversation
    clock: float
    """The store's time when it was read. Only this may be used to call a lease expired."""
    read_at: float
    head: Head
    subscribed: bool = False
    event_finished: bool = False
    """Whether the turn that was asked for has finished, within its dedup window."""
    turn: Turn | None = None
    front: Turn | None = None
    """The unfinished turn with the lowest position."""
    soonest: Turn | None = None
    """The turn with the lowest ``due_at``, and among those the lowest id."""
    action: StoredAction | None = None

    def now(self) -> float:
        """An estimate of the store's time, for setting times rather than judging them."""
        return self.clock + monotonic() - self.read_at

    def after(self, change: "Change") -> "Snapshot":
        """The head, ``front`` and ``soonest`` once the change is committed, with no new read.

        Where a turn that was not read could now be in front, ``front`` is None. Where one could
        be the soonest, the old ``soonest`` stays, since none of them is due before it.
        """
        head, turns = change.head, {turn.id: turn for turn in (self.front, self.soonest) if turn}
        turns |= {turn.id: turn for turn in change.saved}
        for turn in change.removed:
            turns.pop(turn.id, None)
        queued = [turn for turn in turns.values() if turn.position is not None]
        timed = [turn for turn in turns.values() if turn.due_at is not None]
        front = min(queued, key=lambda turn: turn.position or 0, default=None)
        unread = head.unfinished - len(queued)
        if front and unread and (front.position or 0) > ((self.front or front).position or 0):
            front = None
        if self.soonest and (unread or head.timers > sum(t.status == "pending" for t in timed)):
            timed.append(self.soonest)
        soonest = min(timed, key=lambda turn: turn.due_at or 0, default=None)
        return Snapshot(
            self.conversation, self.clock, self.read_at, head, front=front, soonest=soonest
        )


class Change(NamedTuple):
    """Writes to one conversation that happen together or not at all."""

    head: Head
    added: tuple[Turn, ...] = ()
    payloads: Mapping[str, str] = EMPTY
    """Payloads by turn id: for each added turn, and each updated one whose payload is replaced."""
    updated: tuple[Turn, ...] = ()
    removed: tuple[Turn, ...] = ()
    finished_events: Mapping[str, float] = EMPTY
    """By the id of a removed turn: until when its event counts as a duplicate."""
    actions: tuple[StoredAction, ...] = ()
    """Actions whose ``CHANGING_FIELDS`` are saved, if they still exist."""
    fence: Fence | None = None
    """The lease to check, if a handler makes the change."""
    outbox_item: int | None = None
    """The outbox item that this change applies. The item must still exist, and is removed."""
    other_writes: Sequence[Any] = ()
    """Writes to records of other kinds."""

    @property
    def saved(self) -> tuple[Turn, ...]:
        return self.added + self.updated
