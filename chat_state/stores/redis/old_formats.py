"""Moves what formats 1 to 3 kept in Redis, in three passes over the keys.

A record is written under its new key before the old one is deleted, so a pass can stop anywhere.
Each write is refused once the move is marked as done, so a slower process can undo nothing.
"""

from collections.abc import Callable, Iterator
from typing import Any

from chat_state.stores import damage
from chat_state.stores.backend import BATCH, Backend, Get, Lacks, Put
from chat_state.stores.codec import decode
from chat_state.stores.ids import digest
from chat_state.stores.kinds import ACTION, ENTRY, FINISHED_EVENT, JOB, STATE, SUBSCRIPTION, TURN
from chat_state.stores.records import Conversation, Scope
from chat_state.stores.redis.client import Client
from chat_state.stores.upgrade import old_records

_JOB, _PROGRESS = "format 4", "conversion-progress"
# Puts the entries of format 1, which had no order in their conversation, before all others.
_LONG_AGO = 1e10
_OLD_INDEXES = (
    *("order", "due", "expiring-turns", "failed", "turns-of", "line", "lines", "busy", "busy-in"),
    *("due-in", "tenants-in", "actions-in", "actions-of", "expiring-actions", "with-actions"),
    *("entry-order", "entries-in", "entry-ages", "expiring-entries", "with-entries", "threads-in"),
    *("conversion", "converted-in", "converted-entries", "jobs"),
)
Move = Callable[[str], Iterator[None] | None]
"""Moves one old key. If the key holds many records, it yields after each batch of them."""


class OldKeys:
    def __init__(self, client: Client, backend: Backend, key_prefix: str) -> None:
        self._client, self._backend, self._key_prefix = client, backend, key_prefix
        self._done_id = digest(key_prefix, _JOB)

    def move(self, scope: Scope | None) -> Iterator[None]:
        """Move all old keys when ``scope`` is None. For a single channel there is nothing to do."""
        passes: list[dict[str, Move]] = [
            {"turn": self._turn, "action": self._action, "jobs": self._jobs},
            {"threads-in": self._threads, "entries": self._entries},
            {"head": self._head, "receipt": self._receipt}
            | dict.fromkeys(("state", "subscribed"), self._unlisted_thread)
            | dict.fromkeys(_OLD_INDEXES, self._delete),
        ]
        while scope is None and not self._backend.find(Get(JOB, [self._done_id])):
            number, cursor = map(int, (self._send("GET", _PROGRESS) or b"0 0").split())
            pattern = f"{self._client.prefix}*"
            cursor, keys = self._client.send("SCAN", cursor, "MATCH", pattern, "COUNT", 10 * BATCH)
            for key in (each.decode(errors="replace")[len(self._client.prefix) :] for each in keys):
                if move := passes[number].get(key.partition(":")[0]):
                    with damage.passing_over("A record of an earlier release"):
                        yield from move(key) or ()
            if (number := number + (cursor == b"0")) < len(passes):
                self._send("SET", _PROGRESS, f"{number} {int(cursor)}")
            else:
                self._put(Put(JOB, {"id": self._done_id, "job": _JOB}, {"ran_at": 0.0}))
                self._delete(_PROGRESS)
            if cursor != b"0":
                yield

    def _turn(self, key: str) -> None:
        fields = self._fields(key)
        extra = {"payload": fields["payload"], "first_started_at": _time(fields, "first-start")}
        row = old_records.row(TURN, decode(fields["record"]), **extra)
        if row["status"] == "running":  # Renewals updated "due", and not the record.
            row["lease_until"] = _time(fields, "due")
        steps = [
            old_records.step(row["id"], name.removeprefix("step:"), value)
            for name, value in fields.items()
            if name.startswith("step:")
        ]
        self._put(Put(TURN, row), *steps)
        conversation = old_records.conversation_of(row)
        self._head(f"head:{conversation.id}", conversation)
        self._thread(conversation)
        self._delete(key)

    def _action(self, key: str) -> None:
        fields = self._fields(key)
        fixed = decode(f"[{fields['fixed']}]")  # Format 1 had the items of an array there.
        times = {f"{name}_at": _time(fields, name) for name in ("created", "expires", "decided")}
        by = dict(zip(("decided_by", "decider_ref"), decode(f"[{fields['by']}]"), strict=True))
        decision = {"choice": decode(fields["choice"])} | by | times
        row = old_records.row(ACTION, fixed if fixed[1:] else fixed[0], **decision)
        self._put(Put(ACTION, row))
        self._thread(old_records.conversation_of(row))
        self._delete(key)

    def _jobs(self, key: str) -> None:
        for job, at in self._fields(key).items():
            self._put(
                Put(JOB, {"id": digest(self._key_prefix, job), "job": job, "ran_at": float(at)})
            )

    def _threads(self, key: str) -> Iterator[None]:
        """Move a channel's listed states and subscriptions.

        The old keys lack the channel's name.
        """
        scope = Scope(key.partition(":")[2], "")
        for number, (name, at) in enumerate(self._client.listed("ZSCAN", key), 1):
            self._thread(scope.conversation(decode(name)), float(at))
            self._send("ZREM", key, name)
            if number % BATCH == 0:
                yield

    def _entries(self, key: str) -> Iterator[None]:
        """Move one user's entries.

        Format 1 kept no user id. The newest entry may have it, and so is deleted last.
        """
        last = f"{int(self._send('HGET', key, 'last') or 0):016d}".encode()
        newest = self._send("HGET", key, last)
        user_id = _entry_fields(newest).get("user_id", "") if newest else ""
        entries = (pair for pair in self._client.listed("HSCAN", key) if pair[0].isdigit())
        for number, (position, stored) in enumerate(entries, 1):
            with damage.passing_over("An entry of an earlier release"):
                self._entry(key.partition(":")[2], position.decode(), stored, user_id)
            if position != last:
                self._send("HDEL", key, position)
            if number % BATCH == 0:
                yield
        self._delete(key)

    def _entry(self, user_ref: str, position: str, stored: bytes, user_id: str) -> None:
        fields = _entry_fields(stored)
        conversation = fields["conversation"]
        number = self._send("ZSCORE", f"entries-in:{conversation.id}", user_ref + position)
        fields["number"] = fields["created_at"] - _LONG_AGO if number is None else float(number)
        fields["user_id"] = fields.get("user_id") or user_id
        own = {"id": digest(user_ref, position), "user_ref": user_ref, "position": int(position)}
        self._put(Put(ENTRY, old_records.row(ENTRY, fields, **own)))
        if number is None:
            self._thread(conversation)

    def _thread(self, conversation: Conversation, active_at: float | None = None) -> None:
        """Move a conversation's state and subscription.

        Format 1 had no list of them, so any other record that names a conversation calls this too.
        """
        state, subscribed = f"state:{conversation.id}", f"subscribed:{conversation.id}"
        active_at = active_at or self._client.now()
        if (fields := self._fields(state)) and "record" not in fields:
            self._put(old_records.of_thread(STATE, conversation, active_at, value=fields["value"]))
        if self._send("TYPE", subscribed) == b"string":
            self._put(old_records.of_thread(SUBSCRIPTION, conversation, active_at))

    def _unlisted_thread(self, key: str) -> None:
        self._thread(_unnamed(key))

    def _head(self, key: str, conversation: Conversation | None = None) -> None:
        """Move a head. Only an idle head comes without ``conversation``, since no turn names it."""
        if "version" in (fields := self._fields(key)):
            stored, version = decode(fields["record"]), fields["version"]
            self._backend.write(
                [Lacks(JOB, self._done_id)],
                [old_records.head(conversation or _unnamed(key), stored, version=version)],
            )
            self._send("HDEL", key, "version")

    def _receipt(self, key: str) -> None:
        if self._send("TYPE", key) == b"string":
            left = {"expires_at": self._send("PTTL", key) / 1000}
            self._put(Put(FINISHED_EVENT, {"id": key.partition(":")[2]}, left))

    def _put(self, record: Put, *children: Put) -> None:
        guards = [Lacks(JOB, self._done_id), Lacks(record.kind, record.row["id"])]
        self._backend.write(guards, [record, *children])

    def _delete(self, key: str) -> None:
        self._send("DEL", key)

    def _fields(self, key: str) -> dict[str, str]:
        """Read a hash. Version 2 of the protocol sends it as a list, and version 3 as a map."""
        reply = self._send("HGETALL", key)
        items = (
            reply.items() if isinstance(reply, dict) else zip(reply[::2], reply[1::2], strict=True)
        )
        return {name.decode(): value.decode(errors="replace") for name, value in items}

    def _send(self, command: str, key: str, *arguments: str | bytes | float) -> Any:
        return self._client.send(command, self._client.prefix + key, *arguments)


def _time(fields: dict[str, str], name: str) -> Any:
    return decode(fields.get(name) or "null")


def _unnamed(key: str) -> Conversation:
    return Conversation(key.partition(":")[2], "", "", "")


def _entry_fields(stored: bytes) -> dict[str, Any]:
    """Parse "scope conversation created expires body".

    In later formats the body is its turn's id, and JSON.
    """
    scope, conversation, created, expires, body = stored.decode().split(" ", 4)
    if body.startswith('"'):
        fields = dict(zip(("key", "role", "platform", "text"), decode(f"[{body}]"), strict=True))
    else:
        turn_id, brace, rest = body.partition("{")
        fields = decode(brace + rest) | {"turn_id": turn_id}
    where = Conversation(conversation, scope, "", fields["key"])
    times = {"created_at": float(created), "expires_at": float(expires) if expires else None}
    return fields | times | {"conversation": where}
