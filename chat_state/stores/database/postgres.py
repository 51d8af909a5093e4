"""Runs ``statements``. Whatever they do not cover, or refuse, goes to the portable classes."""

from typing import Any

from pydantic_core import from_json, to_json

from chat_state.fields import escape
from chat_state.stores.arguments import MAX_COUNT
from chat_state.stores.database import keyed, reads, sequences, threads, transcripts, turns
from chat_state.stores.database import statements as sql
from chat_state.stores.database.database import Table
from chat_state.stores.database.rows import ACTION, ENTRY, HEAD, TURN
from chat_state.stores.ids import digest, state_tag
from chat_state.stores.records import Change, Conversation, Entry, Fence, Snapshot, Turn
from chat_state.stores.storage import Bounds, Pushed, SequenceKind

Params = dict[str, Any]

# Enough for any one event. Each further shape of change would be one more statement to keep.
_MOST_EFFECTS = 3


class _Postgres(Table):
    def write_fenced(self, fence: Fence | None, write: str, params: Params) -> bool:
        statement = sql.fenced(write, bool(fence), bool(fence and fence.step))
        return self.write(statement, params | _fence_params(fence) if fence else params)

    def named(self, key: str, *kind: str) -> Params:
        return {"id": self.id_of(*kind, key), "prefix": self.escaped_prefix, "key": escape(key)}

    def inside(self, conversation: Conversation) -> Params:
        return {
            "prefix": self.escaped_prefix,
            "conversation_ref": conversation.id,
            "scope": conversation.scope,
            "channel": escape(conversation.channel),
            "conversation": escape(conversation.key),
        }


def _json(columns: Params) -> str:
    """Their text has been escaped, so the quickest encoder will do."""
    return to_json(columns).decode()


def _fence_params(fence: Fence) -> Params:
    step_id, step = fence.step or (None, None)
    return {"turn_id": fence.turn_id, "owner": fence.owner, "step_id": step_id, "step": step}


def _prefixed(prefix: str, params: Params) -> Params:
    return {prefix + name: value for name, value in params.items()}


def _saving(turn: Turn) -> Params:
    return {"id": turn.id, "turn": _json(TURN.for_sql(turn)), "starts": turn.status == "running"}


def _effects(change: Change) -> list[tuple[str, Params]]:
    until = change.finished_events
    return [
        *(("add", _saving(t) | {"payload": change.payloads[t.id]}) for t in change.added),
        *(("update", _saving(turn)) for turn in change.updated),
        *(
            (
                "finish" if turn.id in until else "forget",
                {"id": turn.id, "until": until.get(turn.id)},
            )
            for turn in change.removed
        ),
        *(("decide", ACTION.for_sql(action)) for action in change.actions),
    ]


class Locks(_Postgres, keyed.Locks):
    def acquire(self, key: str, owner: str, ttl: float) -> bool:
        holder = {"owner": escape(owner), "owner_ref": digest(owner), "ttl": ttl}
        return self.write(sql.ACQUIRE, self.named(key) | holder)


class Values(_Postgres, keyed.Values):
    def set(self, key: str, value: str, ttl: float | None) -> None:
        self.write(sql.SET, self.named(key) | {"value": value, "ttl": ttl})

    def add(self, key: str, value: str, ttl: float | None) -> bool:
        return self.write(sql.SET_IF_ABSENT, self.named(key) | {"value": value, "ttl": ttl})

    def consume(self, key: str) -> Any:
        return self.scalar(sql.CONSUME, {"id": self.id_of(key)}, writes=True)


class Sequences(_Postgres, sequences.Sequences):
    def push(self, kind: SequenceKind, key: str, value: str, bounds: Bounds) -> Pushed:
        cap, evict, ttl = bounds
        limit = cap if cap and not evict else MAX_COUNT
        params = {"kind": kind, "value": value, "cap": cap, "limit": limit, "ttl": ttl}
        if length := self.scalar(sql.PUSH, self.named(key, kind) | params, writes=True):
            return True, length
        return super().push(kind, key, value, bounds)

    def slice(self, key: str, start: int, stop: int) -> str:
        params = {"id": self.id_of("list", key), "start": start, "stop": stop}
        return ",".join([row[0] for row in self.read(sql.slice_(start < 0, stop < 0), params)])


class Turns(_Postgres, turns.Turns):
    def load(self, conversation: Conversation, turn_id: str = "", action_id: str = "") -> Snapshot:
        return self._load(conversation, turn_id, action_id, flushes=False)

    def load_durable(self, conversation: Conversation, turn_id: str, action_id: str) -> Snapshot:
        return self._load(conversation, turn_id, action_id, flushes=True)

    def _load(
        self, conversation: Conversation, turn_id: str, action_id: str, *, flushes: bool
    ) -> Snapshot:
        ids = {"conversation_ref": conversation.id, "turn_id": turn_id, "action_id": action_id}
        [row] = self.read(sql.load(bool(action_id), flushes), ids)
        return turns.to_snapshot(
            conversation, row[:3], [part and from_json(part) for part in row[3:]]
        )

    def commit(self, snapshot: Snapshot, change: Change) -> bool:
        is_unusual = change.fence or len(change.payloads) > len(change.added)
        if is_unusual or len(effects := _effects(change)) > _MOST_EFFECTS:
            return super().commit(snapshot, change)
        params = self.inside(snapshot.conversation) | {"head": _json(HEAD.for_sql(change.head))}
        params["seen"] = snapshot.head.version
        for number, (_, values) in enumerate(effects):
            params |= _prefixed(f"e{number}_", values)
        shape = (effect for effect, _ in effects)
        return self.write(sql.commit(bool(snapshot.head.version), *shape), params)

    def renew(self, fence: Fence, ttl: float) -> None:
        statement = sql.RENEW_WITH_STEP if fence.step else sql.RENEW
        if not self.write(statement, _fence_params(fence) | {"ttl": ttl}):
            super().renew(fence, ttl)


class Threads(_Postgres, threads.Threads):
    def state(self, conversation: Conversation) -> Any:
        return self.scalar(reads.STATE, {"id": conversation.id})

    def save_state(
        self, fence: Fence | None, conversation: Conversation, value: str | None, seen: str | None
    ) -> bool:
        params = {"value": value, "tag": state_tag(value), "seen": seen, "blind": seen is None}
        statement = sql.SWAP_STATE if seen else sql.PUT_STATE
        if value and self.write_fenced(fence, statement, self.inside(conversation) | params):
            return True
        return super().save_state(fence, conversation, value, seen)

    def set_subscribed(self, fence: Fence | None, conversation: Conversation, on: bool) -> None:
        if not (on and self.write_fenced(fence, sql.SUBSCRIBE, self.inside(conversation))):
            super().set_subscribed(fence, conversation, on)


class Transcripts(_Postgres, transcripts.Transcripts):
    def append(self, fence: Fence | None, entry: Entry, ttl: float | None, cap: int | None) -> None:
        params: Params = {"entry": _json(ENTRY.for_sql(entry)), "user_ref": entry.user_ref}
        params |= {"prefix": self.escaped_prefix, "ttl": ttl, "cap": cap}
        if not self.write_fenced(fence, sql.append_entry(bool(cap)), params):
            super().append(fence, entry, ttl, cap)
