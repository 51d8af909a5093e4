"""Where turns overlap: finds the earlier messages that another turn is answering."""

from collections.abc import Sequence
from itertools import takewhile

from chat_state import Thread
from chat_state.contrib.agents.pairing import HistoryItem
from chat_state.stores.records import EntryQuery


def answered_elsewhere(thread: Thread, messages: Sequence[HistoryItem]) -> set[str | None]:
    """Return the turn ids of the messages that another turn is answering, or has answered.

    None of ``messages`` has an answer that this turn can see. A turn sees no entry that is newer
    than its start, so the other may even have finished. Turns are read before entries, since an
    answer is written before its turn ends.
    """
    setup, conversation, _, _ = thread.effects.context
    ids = {piece.turn for piece in messages if piece.turn}
    if not (ids and setup.rules.mode.overlaps):
        return set()
    under_way = {turn.id for turn in setup.turns.find([*ids]) if turn.position is not None}
    since, query = min(p.at for p in messages), EntryQuery(setup.scope, None, conversation)
    later = takewhile(lambda e: e.created_at >= since, setup.storage.transcripts.find(query, 20))
    return {*under_way, *(e.turn_id for e in later if e.role == "assistant" and e.turn_id in ids)}
