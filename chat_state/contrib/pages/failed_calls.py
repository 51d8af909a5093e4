"""Keeps a failed turn's tool calls on the page, since they may have taken effect."""

import math
from collections.abc import Mapping, Sequence

from chat_state.contrib.pages.view import BotMessage, UserMessage
from chat_state.runtime.replies.chunks import calls_shown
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
        self, items: list[Item], entries: Sequence[Entry], failed: list[Turn], earlier: set[str]
    ) -> list[Item]:
        """Return the items, with the calls of each reply that a failed turn has not finished.

        They follow the items from before the failure. ``earlier`` has the ids of finished replies
        that the items may lack.
        """
        self._read(sorted(failed, key=lambda turn: turn.failed_at or 0)[-_MOST_TURNS:])
        if not any(self._replies.values()):
            return items
        items, times = [*items], {entry.id: entry.created_at for entry in entries}
        whole = {item.id for item in items} | earlier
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
        self._replies = {t: known[t] if t in known else _replies(t, chunks) for t in failed}


def _replies(turn: Turn, chunks: Mapping[str, str]) -> list[BotMessage]:
    return [BotMessage(*each, turn.public_id) for each in calls_shown(turn, chunks).items()]
