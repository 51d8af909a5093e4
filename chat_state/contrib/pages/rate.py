"""Counts an actor's messages of the last minute, in the store, so all processes share the count."""

import math
from typing import Any

from django.utils.translation import gettext as _

from chat_state import Channel
from chat_state.contrib.pages.refusals import Refused
from chat_state.contrib.platforms import store_key
from chat_state.exceptions import LeaseLost, LockTimeout
from chat_state.stores.ids import digest, nonce

WINDOW = 60.0
_LOCK_TTL = 5.0
_ID_LENGTH = 12


class Rate:
    """Limits one actor's events a minute.

    The stored value is a list of times, each with a short digest of its event's id.
    """

    def __init__(
        self, channel: Channel[Any], actor: str, limit: int | None, of: str = "rate"
    ) -> None:
        self._store, self._limit = channel.store, limit
        self._key = store_key(f"web:{of}", channel.scope.id, actor)

    def count(self, event_id: str = "") -> None:
        """Count an event, unless this id has been counted. A refused one is not counted."""
        if self._limit is None:
            return
        id_ = digest(event_id or nonce())[:_ID_LENGTH]
        stored = self._store.get(self._key)
        # A refusal waits for no lock.
        if stored and self._recent_with_event(stored, id_, self._limit) is None:
            return
        try:
            with self._store.lock(self._key, ttl=_LOCK_TTL, wait=2 * _LOCK_TTL):
                if recent := self._recent_with_event(
                    self._store.get(self._key, []), id_, self._limit
                ):
                    self._store.set(self._key, recent, WINDOW)
        except (LockTimeout, LeaseLost):
            raise _too_fast(1) from None

    def _recent_with_event(self, stored: list[Any], id_: str, limit: int) -> list[Any] | None:
        """Return the last minute's events with this one added, or None if it is there already."""
        now = self._store.now()
        recent = [(at, each) for at, each in stored if at > now - WINDOW]
        if any(each == id_ for _at, each in recent):
            return None
        if len(recent) >= limit:
            raise _too_fast(recent[-limit][0] + WINDOW - now)
        return [*recent, (now, id_)]


def _too_fast(seconds: float) -> Refused:
    reason = _("You are sending messages too quickly. Try again shortly.")
    return Refused(429, reason, retry_after=max(1, math.ceil(seconds)))
