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
    """Return the items, with the calls of the reply that each failed turn was writing.

    They follow the items from before the failure. The reply's words are left out, as they may be
    what failed the turn.
    """
    times, whole = {entry.id: entry.created_at for entry in entries}, {item.id for item in items}
    items = [*items]
    for turn, stored in sorted(failed.items(), key=lambda each: each[0].failed_at or 0):
        name, draft = next(reversed([*stored.drafts.items()]), ("", Draft()))
        if name not in whole and (calls := _calls_of(draft)).parts:
            later = (
                at
                for at, item in enumerate(items)
                if item.id in whole and times.get(item.entry_id, math.inf) > (turn.failed_at or 0)
            )
            items.insert(next(later, len(items)), BotMessage(name, calls, turn.public_id))
    return items


def _calls_of(draft: Draft) -> Draft:
    """A draft's calls, without those that were about to be asked about."""
    calls = (p for p in draft.parts if isinstance(p.part, ToolCall) and p.part.state != "waiting")
    return Draft(parts=tuple(each._replace(at=0) for each in calls))
