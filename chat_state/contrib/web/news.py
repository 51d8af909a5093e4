"""Tells a client of replies that it has not asked for, as its protocol cannot."""

from collections.abc import Iterator
from itertools import islice
from time import monotonic

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpResponseBase

from chat_state.contrib.pages import (
    IDLE_LIFE,
    UNDER_WAY,
    Encoder,
    Event,
    NewerDrafts,
    Progress,
    View,
    Visit,
    respond,
)
from chat_state.contrib.platforms import digest


def news(visit: Visit, name: str) -> HttpResponseBase:
    """Stream a tag that changes when the chat gets a reply that the client has not asked for.

    Under WSGI a stream takes a thread, so there it ends after its first event.
    """
    life = IDLE_LIFE if isinstance(visit.request, ASGIRequest) else 0
    return respond(visit, visit.reader(visit.chat(name)), _News(life))


class _News(Encoder):
    """Sends a tag that stands for the last reply that answers no message, and the failed turns.

    The tag is None if there is neither.
    """

    def __init__(self, life: float) -> None:
        self._ends_at = monotonic() + life
        self._view: View | None = None
        self._sent: Event | None = None

    def events(self, view: View, newer: NewerDrafts) -> Iterator[Event]:
        self.is_done = monotonic() >= self._ends_at
        if view is self._view:
            return
        self._view = view
        left_out = {said.turn for said in view.messages}
        left_out |= {turn for turn, each in view.turns.items() if each.state in UNDER_WAY}
        unasked = (reply.id for reply in reversed(view.replies()) if reply.turn not in left_out)
        late = (turn for turn, each in view.turns.items() if _has_failed(each))
        names = [*islice(unasked, 1), *sorted(late)]
        if (event := {"tag": digest(*names) if names else None}) != self._sent:
            self._sent = event
            yield event

    def cut(self) -> Iterator[Event]:
        return iter(())


def _has_failed(turn: Progress) -> bool:
    """Whether an earlier attempt of the turn has failed.

    That stays true while the turn runs again, so that the tag changes when it has its answer.
    """
    return turn.attempt > 1 if turn.state == "running" else turn.attempt > 0
