"""Notices: what the site's own code tells a conversation."""

from dataclasses import dataclass
from typing import Any

from django.utils.translation import gettext

from chat_state.runtime.events.fields import clean
from chat_state.runtime.events.handlers import named
from chat_state.runtime.events.payload import Payload
from chat_state.stores.arguments import Duration, check_key


@dataclass(frozen=True, kw_only=True)
class Notice:
    """An event from your own code, for ``on_notice(name)``. The same id makes it the same event.

    Inside a transaction, it happens only if that commits.
    """

    id: str
    conversation: str
    name: str
    data: Any = None
    context: Any = None
    """JSON for ``thread.context``."""
    actor: str | None = None
    """Whom the notice is for. Its turn's entries go into their history, and are erased with it."""
    platform: str = "web"
    dedup_ttl: Duration | None = None

    def __post_init__(self) -> None:
        clean(self)
        vars(self)["name"] = check_key(self.name, "Notice.name")


@dataclass(kw_only=True)
class NoticePayload(Payload):
    """A notice as its turn keeps it.

    It needs no subscription, and is never dropped, merged or interrupted.
    """

    kind, marker, event_class = "notice", "is_notice", Notice
    is_from_the_site = can_be_cancelled = True

    @property
    def handler_names(self) -> tuple[str, ...]:
        return (named("on_notice", self.event.name),)

    @property
    def context(self) -> Any:
        return self.event.context

    def describe(self) -> str:
        return gettext("Notice: %(name)s") % {"name": self.event.name}
