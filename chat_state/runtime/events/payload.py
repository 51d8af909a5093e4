"""``Payload``, the base class for each kind of event, and the types that its methods use."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from chat_state.runtime.events.decisions import Decision
from chat_state.runtime.events.handlers import Handlers
from chat_state.stores.chat.turns import TurnStorage
from chat_state.stores.codec import dump, known_fields
from chat_state.stores.records import Conversation, Snapshot

T = TypeVar("T")


class Outcome(StrEnum):
    """What ``dispatch`` did with an event. Each member equals its value."""

    HANDLED = "handled"
    QUEUED = "queued"
    DUPLICATE = "duplicate"
    DROPPED = "dropped"
    IGNORED = "ignored"
    FORBIDDEN = "forbidden"
    EXPIRED = "expired"
    ALREADY_DECIDED = "already_decided"


class Speaker(NamedTuple):
    """The user and the actor on whose behalf a turn runs."""

    user_id: str | None
    actor: str | None
    platform: str | None
    default_allowed: str | None = None
    """The actor who may click its buttons, unless the handler names others."""
    context: Any = None
    asks_staff: bool = False
    """Whether its approvals are for staff, unless the handler says otherwise."""


class Reception(NamedTuple):
    """What a kind may consult to accept or refuse an event."""

    snapshot: Snapshot
    turns: TurnStorage
    handlers: Handlers
    action_retention: float
    user_id: str | None = None
    """The event's user. It may be None only because the channel has not been asked yet."""


class Accepted(NamedTuple):
    payload: "Payload"
    conversation: Conversation | None = None
    """Where the turn belongs, if that may be another conversation than the event's."""
    awaits_subscription: bool = False
    subject_ref: str = ""
    """Another user whose data the turn holds."""
    decision: Decision = Decision()
    tenant: str = ""
    """The turn's tenant, if that may differ from the event's."""


@dataclass(kw_only=True)
class Payload(ABC):
    """An event as its turn keeps it. There is one subclass for each kind of event."""

    kind: ClassVar[str]
    """The ``kind`` of its turns."""
    marker: ClassVar[str]
    """A key of its stored JSON that the kinds after it in ``KINDS`` do not have."""
    event_class: ClassVar[type]
    is_dispatched: ClassVar[bool] = True
    """False if the engine makes these events itself."""
    is_message: ClassVar[bool] = False
    """Whether it can be dropped, join a burst, interrupt, and be interrupted."""
    is_from_the_site: ClassVar[bool] = False
    """Whether the site's own code causes the event, which then follows that code's transaction."""
    can_be_cancelled: ClassVar[bool] = False
    can_be_forced_out: ClassVar[bool] = False
    has_users_handler: ClassVar[bool] = True
    """Whether the turn runs a handler of the site's.

    If not, no tenant's cap delays the turn, and ``on_failure`` is not told of it.
    """
    only_writes_entry: ClassVar[bool] = False
    """Whether its turn calls no handler, and writes its entry even if it has no user."""
    is_by_staff: ClassVar[bool] = False
    """Whether staff caused the event. The channel is then not asked for a user id or a tenant."""

    event: Any
    user_id: str | None
    trace: str = ""
    """The tracing span that caused the event, as a W3C ``traceparent``."""
    is_edited: bool = False
    """Whether its ``words`` have changed since it arrived."""
    inherited_context: Any = None
    """For a timer or a click: the context of the turn that made the timer or the button."""

    # How it is accepted

    @classmethod
    def action_id(cls, event: Any, key_prefix: str) -> str:
        """Return the id of the action that ``receive`` needs in its snapshot, or "" for none."""
        return ""

    @classmethod
    def receive(cls, event: Any, at: Reception) -> Accepted | Outcome:
        """Accept or refuse an event that is no duplicate. It may be called more than once."""
        return Accepted(cls(event=event, user_id=at.user_id))

    def fire(self, at: Reception) -> Decision | None:
        """Return what a waiting timer decides when it fires, or None if it must not fire."""
        return Decision()

    # How it is stored

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Self:
        """Build a payload from the JSON that ``fields`` gave."""
        return cls(event=build(cls.event_class, stored["event"]), user_id=stored["user_id"])

    def fields(self) -> dict[str, Any]:
        stored = {self.marker: True, "user_id": self.user_id, "event": dict(vars(self.event))}
        stored |= {} if self.inherited_context is None else {"context": self.inherited_context}
        return stored | ({"trace": self.trace} if self.trace else {})

    def pack(self) -> str:
        return dump(self.fields())

    # How it is routed

    @property
    @abstractmethod
    def handler_names(self) -> tuple[str, ...]:
        """The decorators whose handler may take it. The first that has one wins."""

    @property
    def subject(self) -> Any:
        """The handler's second argument."""
        return self.event

    @property
    def speaker(self) -> Speaker:
        actor = self.event.actor
        return Speaker(self.user_id, actor, self.event.platform, actor, self.context)

    @property
    def context(self) -> Any:
        """What its handler gets as ``thread.context``."""
        return self.inherited_context

    @property
    def words(self) -> str:
        """What its user wrote, which goes into the transcript when the turn starts."""
        return ""

    @property
    def is_private(self) -> bool:
        """Whether it says that the conversation is its user's alone."""
        return False

    @property
    def replaces(self) -> tuple[str, ...]:
        """The turns and the entries whose words leave the transcript when it starts."""
        return ()

    def details(self) -> dict[str, Any] | None:
        """Return the data for the message's entry, used if a page shows it or it has files."""
        return None

    @property
    def has_files(self) -> bool:
        return False

    @property
    def decides_approval(self) -> bool:
        return False

    @abstractmethod
    def describe(self) -> str:
        """Return a short description of the event, for the admin."""

    # How it is merged and erased

    def with_earlier(self, earlier: Sequence["Payload"]) -> Self:
        """Return this payload with the events of the turns merged into its turn, oldest first."""
        return self

    def without_actor(self) -> Self:
        """Return this payload without its actor's data.

        This is for a turn that stays with its user when the other user who caused it is erased.
        """
        return self


def build(kind: type[T], stored: dict[str, Any]) -> T:
    """Build a dataclass from stored fields, ignoring any that it does not declare."""
    return kind(**known_fields(kind.__dataclass_fields__, stored))  # type: ignore[attr-defined]
