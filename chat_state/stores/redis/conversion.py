"""Converts format 1 on Redis, by its indexes. Workers of format 2 may be running meanwhile."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from chat_state.stores import damage, format_1
from chat_state.stores.codec import decode, dump
from chat_state.stores.conversion import Conversion
from chat_state.stores.packing import pack
from chat_state.stores.records import Conversation, Head, Scope, StoredAction, Turn
from chat_state.stores.redis.actions import undecided
from chat_state.stores.redis.client import BATCH, Client, named, pairs, raw
from chat_state.stores.redis.threads import Threads

_DONE = b"done"


class RedisConversion(Conversion):
    """One hash says how far each index has been walked. A field changes only if it is as read."""

    def __init__(self, client: Client) -> None:
        super().__init__()
        self._client, self._prefix, self._threads = client, client.prefix, Threads(client)

    def batches(self, scope: Scope | None) -> Iterator[None]:
        yield from self._walk("ZSCAN", "expiring-actions", self._action)
        yield from self._walk("ZSCAN", "expiring-turns", self._turn)
        if scope is None:
            return
        busy = f"busy:{scope.id}"
        yield from self._walk("HSCAN", busy, partial(self._list_as_busy, scope))
        self._send("DEL", busy)
        yield from self._walk("SSCAN", f"busy-in:{scope.id}", partial(self._queue, scope))
        yield from self._walk("SSCAN", f"failed:{scope.id}", self._turn)
        # Entries of format 1 are older than all others, so most stores need no walk.
        oldest = self._send("ZRANGE", entries := f"entry-ages:{scope.id}", 0, 0)
        is_needed = any(self._stored_entry(member.decode())[-1][:1] == '"' for member in oldest)
        self._send("HSETNX", "conversion", entries, 0 if is_needed else _DONE)
        yield from self._walk("ZSCAN", entries, partial(self._entry, scope))
        while self._client.run("convert_order", scope.id):
            yield

    def _walk(self, command: str, index: str, convert: Callable[[str], object]) -> Iterator[None]:
        while (cursor := self._send("HGET", "conversion", index)) != _DONE:
            cursor, page = self._send(command, index, cursor or 0, "COUNT", BATCH)
            for member in page if command == "SSCAN" else page[::2]:
                with damage.passing_over("A record of format 1"):
                    convert(member.decode(errors="surrogatepass"))
            self._send("HSET", "conversion", index, _DONE if cursor == b"0" else cursor)
            if cursor != b"0":
                yield

    def _list_as_busy(self, scope: Scope, conversation_id: str) -> None:
        key = self._send("HGET", f"busy:{scope.id}", conversation_id)
        if key and self._send("EXISTS", f"order:{conversation_id}"):
            self._send("SADD", f"busy-in:{scope.id}", key)
            self._send("ZADD", f"due-in:{scope.id}", "NX", 0, key)

    def _queue(self, scope: Scope, key: str) -> None:
        for turn_id in self._send("ZRANGE", f"order:{scope.conversation(key).id}", 0, -1):
            self._turn(turn_id.decode())

    def _conversation(self, conversation: Conversation) -> None:
        self._threads.touch(conversation)
        key = f"head:{conversation.id}"
        if (old := self._fields(key).get("record", "")).startswith("["):
            self._swap(key, "record", old, dump(pack(format_1.read(Head, decode(old)))))

    def _turn(self, turn_id: str) -> None:
        for field, old in self._fields(key := f"turn:{turn_id}").items():
            if field == "record" and old.startswith("["):
                turn = format_1.read(Turn, decode(old))
                self._conversation(turn.conversation)
                self._swap(key, field, old, dump(pack(turn)))
            elif field.startswith("step:") and (step := format_1.converted_step(old)):
                self._swap(key, field, old, step)

    def _action(self, action_id: str) -> None:
        key = f"action:{action_id}"
        while (fields := self._fields(key)) and "conversation" not in fields:
            # Format 2 rewrote the fixed fields as an object if it saved a decision.
            fixed: Any = decode(f"[{fields['fixed']}]")
            action = format_1.read(StoredAction, fixed) if len(fixed) > 1 else None
            where = action.conversation if action else Conversation(*fixed[0]["conversation"])
            id_, scope_id, name = named(where)
            self._conversation(where)
            self._swap(
                *(key, "fixed", fields["fixed"], undecided(action) if action else fields["fixed"]),
                ("HSET", key, "scope", scope_id, "conversation", id_),
                ("SADD", f"actions-in:{id_}", action_id),
                ("HSET", f"with-actions:{scope_id}", id_, name),
            )

    def _entry(self, scope: Scope, member: str) -> None:
        *header, body = stored = self._stored_entry(member)
        if not body.startswith('"'):
            return
        fields = dict(zip(("key", "role", "platform", "text"), decode(f"[{body}]"), strict=True))
        user_ref, position = member[:-16], member[-16:]
        body = dump(fields | {"user_id": self._user_id(user_ref)})
        id_, _, name = named(conversation := scope.conversation(fields["key"]))
        self._conversation(conversation)
        self._swap(
            *(f"entries:{user_ref}", position, " ".join(stored), " ".join([*header, body])),
            ("ZADD", f"converted-entries:{id_}", header[2], member),
            ("SADD", f"converted-in:{scope.id}", id_),
            ("HSET", f"with-entries:{scope.id}", id_, name),
        )

    def _user_id(self, user_ref: str) -> str:
        """Format 1 kept only its digest. It is known if the user has a newer entry."""
        last = int(self._send("HGET", f"entries:{user_ref}", "last") or 0)
        body = self._stored_entry(f"{user_ref}{last:016d}")[-1].lstrip("0123456789abcdef")
        return str(decode(body)["user_id"]) if body.startswith("{") else ""

    def _stored_entry(self, member: str) -> list[str]:
        """Its scope, conversation, time, expiry and body."""
        stored: bytes = self._send("HGET", f"entries:{member[:-16]}", member[-16:]) or b""
        return stored.decode(errors="replace").split(" ", 4)

    def _fields(self, key: str) -> dict[str, str]:
        return pairs(self._send("HGETALL", key))

    def _send(self, command: str, key: str, *arguments: str | bytes | float) -> Any:
        return self._client.send(command, raw(self._prefix + key), *arguments)

    def _swap(self, key: str, field: str, old: str, new: str, *then: tuple[str, ...]) -> None:
        commands = (part for command in then for part in (str(len(command)), *command))
        self._client.run("convert_field", key, field, old, new, *commands)
