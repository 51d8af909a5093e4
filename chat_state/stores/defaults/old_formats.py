"""Moves what formats 1 to 3 kept in the journal. With no way to list keys, it goes by indexes.

Each batch is one transaction, which also takes what it has moved out of its old index.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from chat_state.stores import damage
from chat_state.stores.backend import Add, Put
from chat_state.stores.defaults.backend import Records
from chat_state.stores.defaults.journal import Journal, Name, Transaction
from chat_state.stores.defaults.sequences import note_sequence
from chat_state.stores.kinds import ACTION, ENTRY, STATE, SUBSCRIPTION, TURN
from chat_state.stores.records import Conversation, Scope
from chat_state.stores.upgrade import old_records

# How many members an old index had in a page.
_PAGE = 64
_BATCH = 64
Move = Callable[[Transaction, str], object]


class OldValues:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def move(self, scope: Scope | None) -> Iterator[None]:
        if scope is None:
            yield from self._drain(_Index, ("entries",), _entry)
            yield from self._drain(_Index, ("actions",), _action)
            yield from self._drain(_Index, ("expiring turns",), _turn)
            yield from self._drain(_Index, ("expiring lists",), partial(note_sequence, kind="list"))
            return
        yield from self._drain(_Index, ("threads in", scope.id), partial(_listed_thread, scope))
        yield from self._drain(_Index, ("failed", scope.id), _turn)
        for name in ("busy", "busy in"):
            yield from self._drain(_Index, (name, scope.id), partial(_turns_of, scope))
        yield from self._drain(_Ranking, ("due in", scope.id), partial(_turns_of, scope))

    def _drain(self, kind: "type[_Index | _Ranking]", name: Name, move: Move) -> Iterator[None]:
        while True:
            with self._journal.transaction() as tx:
                members = [*islice(kind(tx, *name), _BATCH)]
                for member in members:
                    with damage.passing_over("A record of an earlier release"):
                        move(tx, member)
                    kind(tx, *name).remove(member)
            if len(members) < _BATCH:
                return
            yield


class _Index:
    """An old index: members in the order of their arrival, in numbered pages."""

    def __init__(self, tx: Transaction, *name: str) -> None:
        self._tx, self._name = tx, ("index", *name)
        head: list[int] = tx.get(*self._name) or [0, 0, 0]
        self._start, self._stop, self._size = head

    def __iter__(self) -> Iterator[str]:
        pages = range(self._start, self._stop // _PAGE + 1) if self._size else ()
        return (member for page in pages for _, member in self._page(page))

    def remove(self, member: str) -> None:
        if (page := _take(self._tx, *self._name, "member", member)) is None:
            return
        kept = [pair for pair in self._page(page) if pair[1] != member]
        self._tx.put((*self._name, "page", str(page)), kept or None)
        while self._start < self._stop // _PAGE and not self._page(self._start):
            self._start += 1
        self._size -= 1
        self._tx.put(self._name, [self._start, self._stop, self._size] if self._size else None)

    def _page(self, page: int) -> list[Any]:
        return self._tx.get(*self._name, "page", str(page)) or []


class _Ranking:
    """An old ranking: members in the order of their scores, in pages that a directory names."""

    def __init__(self, tx: Transaction, *name: str) -> None:
        self._tx, self._name = tx, ("ranking", *name)

    def __iter__(self) -> Iterator[str]:
        pages = self._tx.get(*self._name) or []
        return (member for _, page in pages for _, member in self._tx.get(*self._name, page) or [])

    def remove(self, member: str) -> None:
        pages = self._tx.get(*self._name) or []
        for at, (_, page) in enumerate(pages):
            pairs = self._tx.get(*self._name, page) or []
            if len(kept := [pair for pair in pairs if pair[1] != member]) < len(pairs):
                self._tx.put((*self._name, page), kept or None)
                if not kept:
                    self._tx.put(self._name, [*pages[:at], *pages[at + 1 :]] or None)
                return


def _take(tx: Transaction, *name: str) -> Any:
    if (value := tx.get(*name)) is not None:
        tx.delete(*name)
    return value


def _entry(tx: Transaction, id_: str) -> None:
    """Move one entry.

    Entries come in the order of their appending, so numbering keeps that order.
    """
    stored, expires_at = _take(tx, "entry", id_)
    row = old_records.row(ENTRY, stored, id=id_, expires_at=expires_at)
    Records(tx).make(Add(ENTRY, row))
    user, conversation = row["user_ref"], row["conversation_ref"]
    for group in ((user,), (user, conversation), (conversation,)):
        _Index(tx, "entries", *group).remove(id_)
    _conversation(tx, old_records.conversation_of(row))


def _action(tx: Transaction, id_: str) -> None:
    Records(tx).make(Put(ACTION, row := old_records.row(ACTION, _take(tx, "action", id_))))
    for name in ("user_ref", "decider_ref", "conversation_ref"):
        _Index(tx, "actions of", row[name]).remove(id_)
    _conversation(tx, old_records.conversation_of(row))


def _turns_of(scope: Scope, tx: Transaction, key: str) -> None:
    id_ = (conversation := scope.conversation(key)).id
    indexes = _Index(tx, "unfinished", id_), _Ranking(tx, "queue", id_), _Ranking(tx, "due", id_)
    for turn_id in [turn_id for index in indexes for turn_id in index]:
        _turn(tx, turn_id)
    _conversation(tx, conversation)


def _turn(tx: Transaction, id_: str) -> None:
    if (stored := _take(tx, "turn", id_)) is None:
        return
    extra = {
        "payload": _take(tx, "payload", id_) or "",
        "first_started_at": _take(tx, "first start", id_),
    }
    Records(tx).make(Put(TURN, row := old_records.row(TURN, stored, **extra)))
    for step_id in [*_Index(tx, "steps", id_)]:
        Records(tx).make(old_records.step(id_, step_id, _take(tx, "step", step_id)))
        _Index(tx, "steps", id_).remove(step_id)
    conversation, line = row["conversation_ref"], row["wait_queue"]
    for name in ("unfinished", row["status"]):
        _Index(tx, name, conversation).remove(id_)
    for name in ("user_ref", "subject_ref"):
        _Index(tx, "turns of", row[name]).remove(id_)
    for ranking in (("queue", conversation), ("due", conversation), ("line", line)):
        _Ranking(tx, *ranking).remove(id_)
    _Index(tx, "lines").remove(line)
    _conversation(tx, old_records.conversation_of(row))
    for dependent in f"{row['merged']} {row['follow_ups']} {row['backups']}".split():
        _turn(tx, dependent)


def _listed_thread(scope: Scope, tx: Transaction, id_: str) -> None:
    if listed := tx.get("thread", id_):
        _conversation(tx, Conversation(id_, *scope, listed[0]))


def _conversation(tx: Transaction, conversation: Conversation) -> None:
    """Convert a conversation's head, state and subscription in place, adding its names to them."""
    records, id_ = Records(tx), conversation.id
    active_at = (_take(tx, "thread", id_) or ("", tx.now))[1]
    if (head := tx.get("head", id_)) is not None and "scope" not in head:
        tx.delete("head", id_)
        records.make(old_records.head(conversation, head))
    if isinstance(state := tx.get("state", id_), str):
        records.make(old_records.of_thread(STATE, conversation, active_at, value=state))
    if tx.get("subscribed", id_) is True:
        records.make(old_records.of_thread(SUBSCRIPTION, conversation, active_at))
