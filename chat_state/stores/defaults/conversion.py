"""Converts format 1 on the journal. With no way to list keys, it goes by the indexes."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from chat_state.stores import damage, format_1
from chat_state.stores.conversion import Conversion
from chat_state.stores.defaults.actions import save_action
from chat_state.stores.defaults.index import PAGE, Index
from chat_state.stores.defaults.journal import Journal, Name, Transaction
from chat_state.stores.defaults.ranking import Ranking
from chat_state.stores.defaults.threads import list_thread
from chat_state.stores.defaults.turns import replace_head
from chat_state.stores.packing import pack, unpack
from chat_state.stores.records import Conversation, Entry, Head, Scope, StoredAction, Turn

Convert = Callable[[Transaction, str], object]
_DONE = "done"


class JournalConversion(Conversion):
    """Each batch is one transaction, which also saves how far its index has been walked."""

    def __init__(self, journal: Journal) -> None:
        super().__init__()
        self._journal = journal

    def batches(self, scope: Scope | None) -> Iterator[None]:
        with self._journal.transaction() as tx:
            # Entries of format 1 are older than all others, so most stores need no walk.
            oldest = (tx.get("entry", id_) for id_ in islice(Index(tx, "entries"), 1))
            is_needed = any(entry and isinstance(entry[0], list) for entry in oldest)
            if not is_needed and tx.get("converted", "entries") is None:
                tx.put(("converted", "entries"), _DONE)
        yield from self._walk(("entries",), _entry)
        yield from self._walk(("actions",), _action)
        yield from self._walk(("expiring turns",), _turn)
        if scope:
            yield from self._walk(("busy", scope.id), partial(_index_queue, scope))
            yield from self._walk(("busy in", scope.id), partial(_queued_turns, scope))
            yield from self._walk(("failed", scope.id), _turn)

    def _walk(self, index: Name, convert: Convert) -> Iterator[None]:
        while True:
            with self._journal.transaction() as tx:
                if (after := tx.get("converted", *index)) == _DONE:
                    return
                batch = list(islice(Index(tx, *index).items(after), PAGE))
                for _, member in batch:
                    with damage.passing_over("A record of format 1"):
                        convert(tx, member)
                tx.put(("converted", *index), batch[-1][0] if len(batch) == PAGE else _DONE)
            if len(batch) == PAGE:
                yield


def _entry(tx: Transaction, entry_id: str) -> None:
    """Newer entries move to the end of their conversation's index too, which keeps the order."""
    fields, expires_at = tx.get("entry", entry_id)
    if isinstance(fields, list):
        entry = format_1.read(Entry, fields)
        tx.put(("entry", entry_id), [pack(entry), expires_at])
        _conversation(tx, entry.conversation)
    else:
        entry = unpack(Entry, fields)
    index = Index(tx, "entries", entry.conversation.id)
    index.remove(entry_id)
    index.add(entry_id)


def _action(tx: Transaction, action_id: str) -> None:
    if isinstance(fields := tx.get("action", action_id), list):
        save_action(tx, action := format_1.read(StoredAction, fields))
        _conversation(tx, action.conversation)


def _turn(tx: Transaction, turn_id: str) -> Turn:
    if isinstance(fields := tx.get("turn", turn_id), list):
        tx.put(("turn", turn_id), fields := pack(format_1.read(Turn, fields)))
    for step_id in Index(tx, "steps", turn_id):
        if step := format_1.converted_step(tx.get("step", step_id)):
            tx.put(("step", step_id), step)
    turn = unpack(Turn, fields)
    _conversation(tx, turn.conversation)
    return turn


def _conversation(tx: Transaction, conversation: Conversation) -> None:
    if isinstance(fields := tx.get("head", conversation.id), list):
        replace_head(tx, conversation, Head(), format_1.read(Head, fields).next_version())
    list_thread(tx, conversation)


def _index_queue(scope: Scope, tx: Transaction, key: str) -> None:
    conversation = scope.conversation(key)
    unfinished = Index(tx, "unfinished", conversation.id)
    for turn_id in list(unfinished):
        turn = _turn(tx, turn_id)
        unfinished.remove(turn_id)
        Index(tx, turn.status, conversation.id).remove(turn_id)
        Ranking(tx, "queue", conversation.id).move(turn_id, None, turn.position)
        Ranking(tx, "due", conversation.id).move(turn_id, None, turn.due_at)
    Index(tx, "busy", scope.id).remove(key)


def _queued_turns(scope: Scope, tx: Transaction, key: str) -> None:
    """Format 2 may have indexed the queue, and left its records as they were."""
    for _, turn_id in Ranking(tx, "queue", scope.conversation(key).id):
        _turn(tx, turn_id)
