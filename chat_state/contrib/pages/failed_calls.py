"""Keeps a failed turn's tool calls on the page, since they may have taken effect."""

import math
from collections.abc import Mapping, Sequence

from chat_state.contrib.pages.view import BotMessage, UserMessage
from chat_state.runtime.parts import ToolCall
from chat_state.runtime.replies.chunks import StoredDraft
from chat_state.runtime.replies.content import Draft
from chat_state.stores.records import Entry, Turn


def with_failed_calls(
    items: list[UserMessage | BotMessage],
    entries: Sequence[Entry],
    failed: Mapping[Turn, StoredDraft],
) -> list[UserMessage | BotMessage]:
    """Return the items, with the calls of each reply that a failed turn has not finished.

    They stand where the turn failed. The reply's words are left out, as they may be what failed it.
    """
    times, whole = {entry.id: entry.created_at for entry in entries}, {item.id for item in items}
    items = [*items]
    for turn, stored in sorted(failed.items(), key=lambda each: each[0].failed_at or 0):
        calls = {name: _calls_of(each) for name, each in stored.drafts.items() if name not in whole}
        later = (
            at
            for at, item in enumerate(items)
            if item.id in whole and times.get(item.entry_id, math.inf) > (turn.failed_at or 0)
        )
        at = next(later, len(items))
        items[at:at] = (BotMessage(n, d, turn.public_id) for n, d in calls.items() if d.parts)
    return items


def _calls_of(draft: Draft) -> Draft:
    """A draft's calls, without those that were about to be asked about."""
    calls = (p for p in draft.parts if isinstance(p.part, ToolCall) and p.part.state != "waiting")
    return Draft(parts=tuple(each._replace(at=0) for each in calls))
