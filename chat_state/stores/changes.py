"""Builds a ``Change`` whose head agrees with its turns."""

from chat_state.stores.ids import nonce
from chat_state.stores.records import Change, Head, StoredAction, Turn, View


def change(
    view: View,
    *,
    add: tuple[Turn, str] | None = None,
    update: tuple[Turn, Turn] | None = None,
    remove: Turn | None = None,
    remember: bool = False,
    action: StoredAction | None = None,
) -> Change:
    """``add`` is a turn and its payload; ``update`` is a turn as it is, and as it will be."""
    added, payload = add or (None, "")
    old, updated = update or (None, None)
    _, last, unfinished, waiting, expires_at = view.head
    for turn, sign in ((added, 1), (updated, 1), (old, -1), (remove, -1)):
        if turn and turn.position is not None:
            last = max(last, turn.position)
            unfinished += sign
            waiting += sign * (turn.status != "running")
    now = view.now()
    receipt_until = now + remove.dedup_ttl if remove and remember else None
    # The head outlives every receipt. Were it swept earlier, a stalled process that saw neither
    # could commit against "no head" again, and record a finished event a second time.
    head = Head(nonce(), last, unfinished, waiting, max(expires_at, receipt_until or now + 1))
    return Change(head, added, payload, updated, remove, receipt_until, action)
