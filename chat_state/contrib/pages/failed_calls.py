"""Keeps a failed turn's tool calls on the page, since they may have taken effect."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from chat_state.contrib.pages.view import BotMessage, UserMessage
from chat_state.runtime.parts import CallState, Placed, ToolCall
from chat_state.runtime.replies.chunks import StoredDraft
from chat_state.runtime.replies.content import Draft
from chat_state.stores.chat.turns import TurnStorage
from chat_state.stores.records import Entry, Turn

Item = UserMessage | BotMessage
_MOST_TURNS = 50


class FailedCalls:
    """Adds calls to one conversation's items. A failed turn's chunks are read only once."""

    def __init__(self, turns: TurnStorage) -> None:
        self._turns = turns
        self._replies: dict[Turn, list[BotMessage]] = {}

    def added_to(
        self, items: list[Item], entries: Sequence[Entry], failed: list[Turn]
    ) -> list[Item]:
        """Return the items, with the calls of each reply that a failed turn has not finished.

        They follow the items from before the failure. The reply's words are left out, as they may
        be what failed the turn.
        """
        self._read(sorted(failed, key=lambda turn: turn.failed_at or 0)[-_MOST_TURNS:])
        if not any(self._replies.values()):
            return items
        items, times = [*items], {entry.id: entry.created_at for entry in entries}
        whole = {item.id for item in items}
        for turn, replies in self._replies.items():
            later = (
                at
                for at, item in enumerate(items)
                if item.id in whole and times.get(item.entry_id, math.inf) > (turn.failed_at or 0)
            )
            at = next(later, len(items))
            items[at:at] = (reply for reply in replies if reply.id not in whole)
        return items

    def _read(self, failed: list[Turn]) -> None:
        known = self._replies
        chunks = self._turns.chunks(*(turn.id for turn in failed if turn not in known))
        self._replies = {t: known[t] if t in known else [*_replies(t, chunks)] for t in failed}


def _replies(turn: Turn, chunks: Mapping[str, str]) -> Iterator[BotMessage]:
    """Yield the turn's streamed replies, each with only the calls that any attempt has shown."""
    calls = defaultdict[str, dict[str, Placed]](dict)
    for attempt in range(1, turn.attempt + 1):
        for name, draft in StoredDraft(turn.id, attempt).read_on(chunks).drafts.items():
            for each in draft.parts:
                was_made = _state_of(each) not in (None, "waiting")
                if was_made and not keeps_result(calls[name].get(each.key, each), each):
                    calls[name][each.key] = each._replace(at=0)
    for name, by_key in calls.items():
        yield BotMessage(name, Draft(parts=tuple(by_key.values())), turn.public_id)


def keeps_result(old: Placed, new: Placed) -> bool:
    """Whether a call is done, although a stream that was cut short shows it as running."""
    return (_state_of(old), _state_of(new)) == ("done", "running")


def _state_of(placed: Placed) -> CallState | None:
    return placed.part.state if isinstance(placed.part, ToolCall) else None
