"""Moves what format 3 kept inside other records into its own records and fields, on any backend.

Each step is safe to repeat. Content that no key opens stays as it is. An unreadable entry is marked
as a possible summary, and an unreadable action as allowing anyone, so that erasures check them.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from chat_state.exceptions import MissingKey
from chat_state.fields import escape
from chat_state.stores import damage
from chat_state.stores.arguments import MAX_COUNT
from chat_state.stores.backend import PAGE, Backend, Delete, Patch, Put, Range, Write
from chat_state.stores.chat.actions import ANY_ACTOR, allowing
from chat_state.stores.chat.chats import listing
from chat_state.stores.chat.owners import OwnerStorage
from chat_state.stores.codec import dump, load_json
from chat_state.stores.ids import digest
from chat_state.stores.kinds import ACTION, CHUNK, ENTRY, STATE, STEP, TURN
from chat_state.stores.records import Chunk, Entry, Scope, State, StoredAction, Turn
from chat_state.stores.schema import Index, Row

_REGENERATED = re.compile(r"(\S+) [0-9a-f]{40}")
_UNFINISHED = ("waiting", "running", "failed", "merged", "backup")


class Format3Converter:
    def __init__(
        self, backend: Backend, scope: Scope, move: Callable[[Scope], Iterator[None]]
    ) -> None:
        self._backend, self._scope, self._move = backend, scope, move
        self.is_complete = True
        """False once the converter has met content that no key opens."""

    def convert(self) -> Iterator[None]:
        """Convert the channel's records, yielding after each full page."""
        # Format 3 kept slots ("places") and owners as conversation states in hidden channels.
        places, owners = (Scope(digest(self._scope.id, each), "") for each in ("places", "owners"))
        for scope, convert in ((places, self._slots), (owners, self._owner)):
            yield from self._move(scope)
            yield from self._each(STATE["channel"], (scope.id,), convert)
        for status in _UNFINISHED:
            yield from self._each(TURN["status"], (self._scope.id, status), self._turn)
        yield from self._each(ACTION["channel"], (self._scope.id,), self._action)
        yield from self._each(ENTRY["channel"], (self._scope.id,), self._entry)
        yield from self._list_chats()

    def _list_chats(self) -> Iterator[None]:
        """Build the chat records from the entries.

        Those come oldest first, so times only advance.
        """
        fields = tuple(name for name in ENTRY.fields if name not in ENTRY.content)
        for page in self._backend.pages(Range(ENTRY["channel"], (self._scope.id,), fields, PAGE)):
            rows: dict[str, Row] = {}
            for found in page:
                stored = ENTRY.blank | dict(zip(fields, found, strict=False))
                entry = ENTRY.load([stored[name] for name in ENTRY.fields])
                row = (put := listing(entry)).row | {"created_at": entry.created_at}
                earlier = rows.get(entry.conversation.id, {})
                row |= {name: earlier[name] for name in put.keeps if earlier.get(name)}
                rows[entry.conversation.id] = row | {"updated_at": entry.created_at}
            self._backend.apply(*(put._replace(row=row, times={}) for row in rows.values()))
            if len(page) == PAGE:
                yield

    def _each(
        self, index: Index, group: tuple[str, ...], convert: Callable[[Any], list[Write]]
    ) -> Iterator[None]:
        for page in self._backend.pages(Range(index, group, index.kind.fields, PAGE)):
            writes = []
            for record in map(index.kind.load, page):
                with damage.passing_over("A record of an earlier release"):
                    writes += convert(record)
            if writes:
                self._backend.apply(*writes)
            if len(page) == PAGE:
                yield

    def _slots(self, state: State) -> list[Write]:
        """Delete an old record of a tenant's slots. No worker that held a slot is running."""
        return [Delete(STATE, [state.id])]

    def _owner(self, state: State) -> list[Write]:
        """Make ``Owner`` records from one user's old list of private conversations."""
        if (user_ref := self._open(state.value)) is None:
            return []
        owned = Scope(digest(user_ref, "private conversations"), "")
        sum(1 for _ in self._move(owned))
        for each in self._backend.records(STATE["channel"], owned.id):
            OwnerStorage(self._backend).note(self._scope.conversation(each.key), user_ref, None)
            self._backend.apply(Delete(STATE, [each.id]))
        return [Delete(STATE, [state.id])]

    def _turn(self, turn: Turn) -> list[Write]:
        """Leave in ``started_at`` only what it means today, and make chunks of former steps."""
        if turn.status == "backup" and turn.backed_up_time is None:
            return [Patch(TURN, [turn.id], {"backed_up_time": turn.started_at, "started_at": None})]
        writes: list[Write] = []
        if turn.status == "waiting" and turn.started_at and turn.started_at < turn.queued_at:
            writes.append(Patch(TURN, [turn.id], {"started_at": None}))
        steps = Range(STEP["parent"], (turn.id,), STEP.fields, MAX_COUNT)
        for step in map(STEP.load, self._backend.find(steps) if turn.attempt else ()):
            if (self._open(step.value) or {}).get("step_kind") == "chunk":
                chunk = CHUNK.row(Chunk(*step), turn_id=turn.id)
                writes += [Put(CHUNK, chunk), Delete(STEP, [step.id])]
        return writes

    def _action(self, action: StoredAction) -> list[Write]:
        """Index an action's allowed actors, and put format 2's one post into the list of posts."""
        if (terms := self._open(action.terms)) is None:
            return [*allowing(action, [ANY_ACTOR])]
        writes: list[Write] = [*allowing(action, terms["allowed"] or ())]
        if post := terms.pop("posted", None):
            terms["posts"] = [post, *terms.get("posts", ())]
            writes.append(
                Patch(ACTION, [action.id], ACTION.to_stored(action.id, {"terms": dump(terms)}))
            )
        return writes

    def _entry(self, entry: Entry) -> list[Write]:
        """Fill ``message_ref`` and ``summary_in``, by which an edit finds the entry."""
        data = self._open(entry.data, {}) if entry.data else {}
        has_summary = data is None or _inside(data, "agent_run").get("has_summary")
        found = {"summary_in": entry.conversation.id if has_summary else ""}
        if again := _REGENERATED.fullmatch(str(_inside(data, "message").get("id"))):
            first_turn = entry.conversation.turn_id(entry.platform, again[1])
            found["message_ref"] = digest(first_turn, "", "entry", "0")
        elif entry.role == "user":
            found["message_ref"] = entry.message_ref or entry.step_id
        new = {name: value for name, value in found.items() if value != getattr(entry, name)}
        if not entry.conversation.channel:  # Redis did not keep it.
            new["channel"] = escape(self._scope.channel)
        return [Patch(ENTRY, [entry.id], new)] if new else []

    def _open(self, content: str, if_null: object = None) -> Any:
        """Parse JSON content. If no key opens it, return None and clear ``is_complete``."""
        try:
            return load_json(content) or if_null
        except MissingKey:
            self.is_complete = False
            return None


def _inside(data: object, key: str) -> dict[str, Any]:
    found = data.get(key) if isinstance(data, dict) else None
    return found if isinstance(found, dict) else {}
