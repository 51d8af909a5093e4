"""Callbacks and approvals. ``TurnStorage`` decides one, in the write that records its click."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from chat_state.stores.backend import (
    BATCH,
    ID,
    IS_LIVE,
    Add,
    Backend,
    Delete,
    Get,
    Patch,
    Put,
    Range,
)
from chat_state.stores.chat.fences import write_fenced
from chat_state.stores.ids import digest
from chat_state.stores.kinds import ACTION, ALLOWED_ACTOR
from chat_state.stores.records import AllowedActor, Conversation, Fence, Scope, StoredAction
from chat_state.stores.schema import Where

_IS_OPEN: Where = (*IS_LIVE, ("decided_at", "=", None))
ANY_ACTOR = ""
"""Stands for the actors of an old action whose terms no key opened when it was converted."""


class ActionStorage:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def add(
        self,
        fence: Fence | None,
        action: StoredAction,
        ttl: float,
        allowed: Iterable[str] = (),
        *,
        is_for_staff: bool = False,
    ) -> None:
        """Store an undecided action. ``allowing`` will find it by each of the ``allowed``."""
        times = {"created_at": 0.0, "expires_at": ttl, "staff_since": 0.0 if is_for_staff else None}
        add = Add(ACTION, ACTION.row(action), times)
        write_fenced(self._backend, fence, [add, *allowing(action, allowed)])

    def get(self, action_id: str) -> StoredAction | None:
        return next(iter(self._backend.get(ACTION, [action_id])), None)

    def with_clock(self, ids: Sequence[str]) -> tuple[float, list[StoredAction]]:
        """The store's time, and the actions with these ids that exist, from one read."""
        pages = (ids[at : at + BATCH] for at in range(0, len(ids), BATCH))
        now, found = self._backend.read([Get(ACTION, page, ACTION.fields) for page in pages])
        return now, [ACTION.load(row) for rows in found for row in rows]

    def of_user(self, user_ref: str) -> Iterator[StoredAction]:
        """The live actions with this ``user_ref`` or ``decider_ref``."""
        own, decided = (
            self._backend.records(ACTION[index], user_ref, where=IS_LIVE)
            for index in ("user", "decider")
        )
        return chain(own, (action for action in decided if action.user_ref != user_ref))

    def with_summaries(self, conversation: Conversation) -> Iterator[StoredAction]:
        return self._backend.records(ACTION["summaries"], conversation.id)

    def open_in(self, conversation: Conversation) -> Iterator[StoredAction]:
        """A conversation's live actions that are undecided."""
        return self._backend.records(ACTION["conversation"], conversation.id, where=_IS_OPEN)

    def open_in_channel(self, scope: Scope) -> Iterator[StoredAction]:
        return self._backend.records(ACTION["channel"], scope.id, where=_IS_OPEN)

    def open_for_staff(self, scope: Scope) -> Iterator[StoredAction]:
        """The open actions that wait for staff, oldest first."""
        return self._backend.records(ACTION["staff"], scope.id, where=_IS_OPEN)

    def allowing(self, scope: Scope, actor: str) -> Iterator[StoredAction]:
        """The actions that were added with this actor among the ``allowed``, and perhaps others."""
        for ref in map(scope.actor_ref, (actor, ANY_ACTOR)):
            query = Range(ALLOWED_ACTOR["actor"], (ref,), ("action_id",), BATCH)
            for page in self._backend.pages(query):
                yield from self._backend.get(ACTION, [row[0] for row in page])

    def forget_allowed(self, action: StoredAction, actor: str) -> None:
        """Unindex an allowed actor. Call this once the actor is out of the action's terms."""
        self._backend.apply(Delete(ALLOWED_ACTOR, [_allowed(action, actor).id]))

    def forget_decider(self, user_ref: str) -> int:
        """Take the user's name off the actions that they decided, and count those."""
        pages = self._backend.pages(Range(ACTION["decider"], (user_ref,), ID, BATCH))
        nobody = {"decided_by": "", "decider_ref": ""}
        patches = (Patch(ACTION, [row[0] for row in page], nobody) for page in pages)
        return sum(self._backend.apply(patch)[0] for patch in patches)


def allowing(action: StoredAction, actors: Iterable[str]) -> list[Put]:
    return [Put(ALLOWED_ACTOR, ALLOWED_ACTOR.row(_allowed(action, each))) for each in {*actors}]


def _allowed(action: StoredAction, actor: str) -> AllowedActor:
    ref = action.conversation.in_scope.actor_ref(actor)
    return AllowedActor(digest(action.id, ref), action.id, ref)
