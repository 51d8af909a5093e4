"""What a page shows of the messages in a queue.

A turn's payload may be large. So a process reads each one once, and keeps only what is shown.
"""

import threading
from collections import OrderedDict
from time import monotonic
from typing import Any, NamedTuple

from chat_state.process.threads import per_process
from chat_state.runtime import events
from chat_state.runtime.events.message import MAX_WAITING_ON_PAGE, MESSAGE
from chat_state.runtime.setup import Setup
from chat_state.runtime.upkeep.edits import LAST_EDIT_TTL, last_edit_key
from chat_state.stores.records import Conversation, Turn

# Shorter than the mark of an edit lasts, or its expiry would bring the old words back.
_KEPT_FOR = LAST_EDIT_TTL / 2
_MOST_CHARACTERS, _CHARACTERS_OF_OVERHEAD = 20_000_000, 2000
_READS_AT_ONCE = 16
# Only the site's own code can queue more. The others are shown as their turns begin.
_MOST_WAITING = 2 * MAX_WAITING_ON_PAGE


class Queued(NamedTuple):
    text: str
    details: dict[str, Any] | None
    """The message's details, such as its id and files, or None if it was deleted."""
    replaces: tuple[str, ...]


def queued_messages(
    setup: Setup, conversation: Conversation, queue: list[Turn]
) -> list[tuple[Turn, Queued]]:
    """Return the queue's messages in order, each with the turn that will answer it."""
    turns = [turn for turn in queue if events.holds_message(turn)]
    newest = {turn.id for turn in turns[-_MOST_WAITING:]}
    last_edit = setup.store.get(last_edit_key(conversation)) if turns else None
    cache = per_process(setup.store, "queued messages", _Cache)
    return [
        (turn, message)
        for turn in turns
        if turn.attempt or turn.id in newest
        for id_ in (*turn.merged.split(), turn.id)
        if (message := cache.read(setup, id_, (turn.arrival, last_edit)))
    ]


class _Cache:
    def __init__(self) -> None:
        self._kept: OrderedDict[object, tuple[float, Queued]] = OrderedDict()
        self._characters, self._mutex = 0, threading.Lock()
        self._reads = [threading.Lock() for _ in range(_READS_AT_ONCE)]

    def read(self, setup: Setup, turn_id: str, version: object) -> Queued | None:
        with self._reads[hash(turn_id) % _READS_AT_ONCE]:
            with self._mutex:
                self._forget_old()
                if kept := self._kept.get((turn_id, version)):
                    return kept[1]
            if not (contents := setup.turns.contents(turn_id)):
                return None
            payload = events.for_listing(contents.payload, turn_id)
            details = (payload.details() or {}).get(MESSAGE)
            message = Queued(payload.words, details, payload.replaces)
            with self._mutex:
                self._kept[turn_id, version] = monotonic() + _KEPT_FOR, message
                self._characters += _size(message)
            return message

    def _forget_old(self) -> None:
        while self._kept:
            expires_at, message = next(iter(self._kept.values()))
            if expires_at > monotonic() and self._characters <= _MOST_CHARACTERS:
                return
            self._kept.popitem(last=False)
            self._characters -= _size(message)


def _size(message: Queued) -> int:
    return len(message.text) + _CHARACTERS_OF_OVERHEAD
