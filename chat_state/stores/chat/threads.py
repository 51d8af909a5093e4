"""A conversation's state and subscription."""

import math
from collections.abc import Iterator

from chat_state.stores.backend import (
    BATCH,
    Add,
    Backend,
    Delete,
    FromNow,
    Get,
    Guard,
    Has,
    Lacks,
    Patch,
    Put,
    Range,
    Write,
)
from chat_state.stores.chat.fences import write_fenced
from chat_state.stores.ids import nonce
from chat_state.stores.kinds import STATE, SUBSCRIPTION
from chat_state.stores.records import Conversation, Fence, Scope, State, Subscription
from chat_state.stores.schema import Where

_ACTIVE_NOW = {"active_at": 0.0}
_BOTH = (STATE, SUBSCRIPTION)


class ThreadStorage:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def state(self, conversation: Conversation) -> State | None:
        query = Get(STATE, (conversation.id,), STATE.fields)
        return STATE.load_first(self._backend.read([query], to_write=True).found[0])

    def save_state(
        self, fence: Fence | None, conversation: Conversation, new: State | None
    ) -> None:
        """Replace or remove the state, whatever it is."""
        write_fenced(self._backend, fence, [_saving(conversation, new)])

    def swap_state(
        self, fence: Fence | None, conversation: Conversation, old: State | None, new: State | None
    ) -> bool:
        """Save the state if the stored one is still ``old``.

        If not, False, and no step is recorded.
        """
        id_ = conversation.id
        guard: Guard = Has(STATE, id_, (("tag", "=", old.tag),)) if old else Lacks(STATE, id_)
        return write_fenced(self._backend, fence, _swapping(conversation, old, new), after=[guard])

    def is_subscribed(self, conversation: Conversation) -> bool:
        return bool(self._backend.find(Get(SUBSCRIPTION, (conversation.id,))))

    def set_subscribed(self, fence: Fence | None, conversation: Conversation, on: bool) -> None:
        put = Put(
            SUBSCRIPTION, SUBSCRIPTION.row(Subscription(*conversation)), _ACTIVE_NOW, ("active_at",)
        )
        write_fenced(
            self._backend, fence, [put if on else Delete(SUBSCRIPTION, (conversation.id,))]
        )

    def touch(self, conversation: Conversation) -> None:
        """Note that a conversation's state and subscription are in use. Making one does so too."""
        self._backend.apply(*(Patch(kind, (conversation.id,), times=_ACTIVE_NOW) for kind in _BOTH))

    def sweep_idle(self, scope: Scope, idle_for: float, dry_run: bool) -> Iterator[int]:
        """Remove states and subscriptions idle for so long, and count their conversations."""
        is_idle: Where = (("active_at", "<=", FromNow(-idle_for)),)
        cutoff = self._backend.read([]).clock - idle_for
        for kind in _BOTH:
            # Not with ``where``, for which one read could go through all that are in use.
            everyone = Range(kind["channel"], (scope.id,), ("id", "active_at"), BATCH)
            for page in self._backend.pages(everyone):
                if not (ids := [row[0] for row in page if (row[1] or math.inf) <= cutoff]):
                    continue
                if not dry_run:
                    yield max(self._backend.apply(*(Delete(each, ids, is_idle) for each in _BOTH)))
                elif kind is STATE:
                    yield len(ids)
                else:
                    yield len(ids) - len(self._backend.find(Get(STATE, ids, where=is_idle)))


def new_state(conversation: Conversation, value: str | None) -> State | None:
    return None if value is None else State(*conversation, value, nonce())


def _saving(conversation: Conversation, state: State | None) -> Write:
    if state is None:
        return Delete(STATE, (conversation.id,))
    return Put(STATE, STATE.row(state), _ACTIVE_NOW, ("active_at",))


def _swapping(conversation: Conversation, old: State | None, new: State | None) -> Iterator[Write]:
    if old:
        yield _saving(conversation, new)
    elif new:
        yield Add(STATE, STATE.row(new), _ACTIVE_NOW)
