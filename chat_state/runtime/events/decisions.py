"""Deciding and revoking an approval, together with its siblings and its timeout.

Each function gives records to save through the conversation's head, so that two rivals cannot
both win. What it reads after the snapshot is therefore current if that commit succeeds.
"""

from collections.abc import Sequence
from typing import NamedTuple

from chat_state.runtime.events.terms import Terms, with_terms
from chat_state.stores.changes import change
from chat_state.stores.chat.turns import TurnStorage
from chat_state.stores.ids import digest
from chat_state.stores.records import Change, Snapshot, StoredAction, Turn


class Decision(NamedTuple):
    """The actions to save, and the timers to remove."""

    actions: Sequence[StoredAction] = ()
    timeouts: Sequence[Turn] = ()


def timeout_id(action_id: str) -> str:
    return digest(action_id, "timeout")


def open_action(snapshot: Snapshot) -> StoredAction | None:
    """The snapshot's action, if it is this conversation's, and can still be clicked."""
    action = snapshot.action
    if action is None or action.conversation.id != snapshot.conversation.id:
        return None
    return action if action.decided_at is None and action.expires_at > snapshot.clock else None


def siblings_of(turns: TurnStorage, action: StoredAction) -> list[StoredAction]:
    terms = Terms.unpack(action.terms)
    ids = terms.siblings if terms else ()
    return [*filter(None, (turns.load(action.conversation, action_id=id_).action for id_ in ids))]


def decide(
    turns: TurnStorage, snapshot: Snapshot, action: StoredAction, retention: float
) -> Decision | None:
    """Return the writes that decide an approval and its siblings, or None if it is decided.

    The siblings' timers stay, and do nothing when they fall due.
    """
    siblings, now = siblings_of(turns, action), snapshot.now()
    if any(each.decided_at is not None for each in (action, *siblings)):
        return None
    decided = action._replace(decided_at=now, expires_at=now + retention, staff_since=None)
    superseded = (with_terms(each, superseded=True)._replace(decided_at=now) for each in siblings)
    return Decision([decided, *superseded], _timeouts(turns, [action]))


def revoke(turns: TurnStorage, snapshot: Snapshot) -> Change | None:
    """Expire the snapshot's action and its siblings, if it is open, and remove their timeouts."""
    if (action := open_action(snapshot)) is None:
        return None
    return expire(turns, snapshot, [action, *siblings_of(turns, action)])


def expire(turns: TurnStorage, snapshot: Snapshot, actions: Sequence[StoredAction]) -> Change:
    expired = [each._replace(expires_at=snapshot.clock) for each in actions]
    return change(snapshot, actions=expired, forget=_timeouts(turns, actions))


def grouped(actions: Sequence[StoredAction]) -> list[StoredAction]:
    """Return these approvals as each other's only siblings, and so all decided or all open."""
    own = {each.id: each.decided_at for each in actions if not _is_superseded(each)}
    decided_at = next(filter(None, own.values()), None)
    return [
        with_terms(
            action,
            siblings=[each.id for each in actions if each is not action],
            superseded=bool(decided_at) and not own.get(action.id),
        )._replace(decided_at=own.get(action.id) or decided_at)
        for action in actions
    ]


def has_timed_out(action: StoredAction) -> bool:
    return action.decided_at is not None and not action.choice and not _is_superseded(action)


def _is_superseded(action: StoredAction) -> bool:
    terms = Terms.unpack(action.terms)
    return bool(terms and terms.superseded)


def _timeouts(turns: TurnStorage, actions: Sequence[StoredAction]) -> list[Turn]:
    ids = [timeout_id(a.id) for a in actions if (t := Terms.unpack(a.terms)) and t.times_out]
    return turns.find(ids) if ids else []
