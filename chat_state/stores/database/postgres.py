"""Runs ``statements``. Whatever they do not cover, or refuse, goes to the portable classes."""

from time import monotonic
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

from chat_state.fields import escape, unescape
from chat_state.stores.arguments import MAX_COUNT, MAX_SECONDS
from chat_state.stores.codec import decode
from chat_state.stores.database import keyed, sequences, threads, transcripts, turns
from chat_state.stores.database import statements as sql
from chat_state.stores.database.database import Table
from chat_state.stores.database.rows import to_action
from chat_state.stores.ids import digest, state_tag
from chat_state.stores.packing import unpack_page
from chat_state.stores.records import (
    Change,
    Conversation,
    Entry,
    EntryQuery,
    Fence,
    Head,
    Turn,
    View,
)
from chat_state.stores.storage import SequenceKind, lease_lost

Params = dict[str, Any]


class Postgres(Table):
    def read(self, statement: str, params: Params) -> list[Any]:
        def work(connection: BaseDatabaseWrapper) -> list[Any]:
            with connection.cursor() as cursor:
                cursor.execute(statement, params)
                return list(cursor.fetchall())

        return self.database.run(work)

    def write(self, statement: str, params: Params) -> bool:
        def work(connection: BaseDatabaseWrapper) -> bool:
            with connection.cursor() as cursor:
                cursor.execute(statement, params)
                return bool(cursor.rowcount)

        return self.database.run(work)

    def scalar(self, statement: str, params: Params) -> Any:
        rows = self.read(statement, params)
        return rows[0][0] if rows else None

    def write_fenced(self, fence: Fence | None, statement: str, params: Params) -> bool:
        if fence is None:
            return self.write(sql.UNFENCED + statement, params)
        return self.write(sql.FENCED + statement, params | _fence_params(fence))

    def named(self, key: str, *kind: str) -> Params:
        return {"id": self.id_of(*kind, key), "prefix": self.escaped_prefix, "key": escape(key)}

    def placed(self, conversation: Conversation) -> Params:
        return {
            "prefix": self.escaped_prefix,
            "conversation_ref": conversation.id,
            "scope": conversation.scope,
            "channel": escape(conversation.channel),
            "conversation": escape(conversation.key),
        }


def _fence_params(fence: Fence) -> Params:
    step_id, step = fence.step or (None, None)
    return {"turn_id": fence.turn_id, "owner": fence.owner, "step_id": step_id, "step": step}


def _unescaped(row: list[Any]) -> list[Any]:
    return [unescape(value) if type(value) is str else value for value in row]


class Subscriptions(Postgres, keyed.Subscriptions):
    def contains(self, key: str) -> bool:
        return bool(self.read(sql.IS_SUBSCRIBED, {"id": self.id_of(key)}))


class Locks(Postgres, keyed.Locks):
    def acquire(self, key: str, owner: str, ttl: float) -> bool:
        holder = {"owner": escape(owner), "owner_ref": digest(owner), "ttl": ttl}
        return self.write(sql.ACQUIRE, self.named(key) | holder)

    def extend(self, key: str, owner: str, ttl: float) -> bool:
        params = {"id": self.id_of(key), "owner_ref": digest(owner), "ttl": ttl}
        return self.write(sql.EXTEND, params)

    def release(self, key: str, owner: str) -> bool:
        return self.write(sql.RELEASE, {"id": self.id_of(key), "owner_ref": digest(owner)})


class Values(Postgres, keyed.Values):
    def get(self, key: str) -> Any:
        return self.scalar(sql.GET, {"id": self.id_of(key)})

    def set(self, key: str, value: str, ttl: float | None) -> None:
        self.write(sql.SET, self.named(key) | {"value": value, "ttl": ttl})

    def add(self, key: str, value: str, ttl: float | None) -> bool:
        return self.write(sql.SET_IF_ABSENT, self.named(key) | {"value": value, "ttl": ttl})

    def consume(self, key: str) -> Any:
        return self.scalar(sql.CONSUME, {"id": self.id_of(key)})


class Sequences(Postgres, sequences.Sequences):
    def push(
        self,
        kind: SequenceKind,
        key: str,
        value: str,
        *,
        cap: int | None,
        evict: bool,
        ttl: float | None = None,
    ) -> tuple[bool, int]:
        limit = cap if cap and not evict else MAX_COUNT
        params = {"kind": kind, "value": value, "cap": cap, "limit": limit, "ttl": ttl}
        if length := self.scalar(sql.PUSH, self.named(key, kind) | params):
            return True, length
        return super().push(kind, key, value, cap=cap, evict=evict, ttl=ttl)

    def slice(self, key: str, start: int, stop: int) -> str:
        params = {"id": self.id_of("list", key), "start": start, "stop": stop}
        return ",".join([row[0] for row in self.read(sql.slice_(start < 0, stop < 0), params)])


class Turns(Postgres, turns.Turns):
    def load(self, conversation: Conversation, turn_id: str = "", action_id: str = "") -> View:
        params = {"conversation_ref": conversation.id, "id": turn_id, "action_id": action_id}
        row = self.read(sql.LOAD_WITH_ACTION if action_id else sql.LOAD, params)[0]
        head = Head(*row[1:6]) if row[1] else Head()
        turn, front, soonest = (
            text and Turn(conversation, *_unescaped(decode(text))) for text in row[8:11]
        )
        action = None
        if action_id and row[11]:
            fields = decode(row[11])
            # The terms are JSON, which is stored as it is.
            action = to_action(tuple(_unescaped(fields)))._replace(terms=fields[2])
        return View(
            conversation, row[0], monotonic(), head, row[6], row[7], turn, front, soonest, action
        )

    def commit(self, view: View, change: Change) -> bool:
        head, added, payload, updated, removed, until, action = change
        touched = [turn for turn in (added, updated, removed) if turn]
        if len(touched) != 1 or action or (removed and not until):
            return super().commit(view, change)
        turn = touched[0]
        params = turn._asdict() | self.placed(view.conversation)
        params |= {f"head_{name}": value for name, value in zip(Head._fields, head, strict=True)}
        params |= {"error": escape(turn.error), "payload": payload, "until": until}
        params["seen"] = view.head.version
        effect = sql.ADD_TURN if added else sql.UPDATE_TURN if updated else sql.FINISH_TURN
        return self.write((sql.SWAP_HEAD if view.head.version else sql.NEW_HEAD) + effect, params)

    def renew(self, fence: Fence, ttl: float) -> None:
        statement = sql.RENEW_WITH_STEP if fence.step else sql.RENEW
        if not self.write(statement, _fence_params(fence) | {"ttl": ttl}):
            raise lease_lost(fence)


class Threads(Postgres, threads.Threads):
    def state(self, conversation: Conversation) -> Any:
        return self.scalar(sql.STATE, {"id": conversation.id})

    def save_state(
        self, fence: Fence | None, conversation: Conversation, value: str | None, seen: str | None
    ) -> bool:
        params = {"value": value, "tag": state_tag(value), "seen": seen, "blind": seen is None}
        statement = sql.SWAP_STATE if seen else sql.PUT_STATE
        if value and self.write_fenced(fence, statement, self.placed(conversation) | params):
            return True
        return super().save_state(fence, conversation, value, seen)

    def is_subscribed(self, conversation: Conversation) -> bool:
        return bool(self.read(sql.IS_SUBSCRIBED, {"id": conversation.id}))

    def set_subscribed(self, fence: Fence | None, conversation: Conversation, on: bool) -> None:
        if not (on and self.write_fenced(fence, sql.SUBSCRIBE, self.placed(conversation))):
            super().set_subscribed(fence, conversation, on)


class Transcripts(Postgres, transcripts.Transcripts):
    def append(self, fence: Fence | None, entry: Entry, ttl: float | None, cap: int | None) -> None:
        params = entry._asdict() | self.placed(entry.conversation) | {"ttl": ttl, "cap": cap}
        params |= {"user_id": escape(entry.user_id), "text": escape(entry.text)}
        statement = sql.append_entry(bool(fence and fence.step), bool(cap))
        if not self.write_fenced(fence, statement, params):
            super().append(fence, entry, ttl, cap)

    def page(self, query: EntryQuery, past: int | None, limit: int) -> list[Entry]:
        params = {
            "user_ref": query.scope.user_ref(query.user_id),
            "conversation_ref": query.conversation and query.conversation.id,
            "past": (MAX_COUNT if query.newest_first else -1) if past is None else past,
            "max_age": query.max_age or MAX_SECONDS,
            "limit": limit,
        }
        rows = self.read(sql.entry_page(bool(query.conversation), query.newest_first), params)
        return unpack_page(
            query,
            [
                [ref, unescape(key), role, platform, unescape(text), created_at, position]
                for ref, key, role, platform, text, created_at, position in rows
            ],
        )
