"""One user's data in one channel, as JSON. It is unchanged, but our own tokens are redacted."""

import json
from base64 import b64encode
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from chat_state.runtime import usage
from chat_state.runtime.effects.log import in_order
from chat_state.runtime.events.decisions import has_timed_out
from chat_state.runtime.events.terms import Terms
from chat_state.runtime.transcripts import public
from chat_state.stores import StateStore, damage, tokens
from chat_state.stores.codec import decode, load_json, readable
from chat_state.stores.kinds import HANDLED_BY_NAME, KINDS, USAGE
from chat_state.stores.records import (
    Conversation,
    Entry,
    EntryQuery,
    Scope,
    StoredAction,
    StoredChat,
    Turn,
    TurnContents,
    UsageTotal,
)
from chat_state.stores.schema import Kind
from chat_state.stores.storage import Storage

Record = dict[str, Any]
_TELEGRAMS_QUOTES = ("reply_to_message", "external_reply", "quote")


class Export:
    def __init__(
        self,
        store: StateStore,
        storage: Storage,
        scope: Scope,
        user_id: str,
        retention: float | None,
    ) -> None:
        self._store, self._storage, self._scope = store, storage, scope
        self.user_id, self._ref, self._retention = user_id, scope.user_ref(user_id), retention

    def sections(
        self, actor_refs: list[str], web_chats: list[Conversation]
    ) -> dict[str, Iterator[Record]]:
        """The export's lists by name, each read as it is iterated.

        ``actor_refs`` are the user's in web chats, and ``web_chats`` those that name no owner yet.
        """
        found = {
            "transcripts": self._entries(),
            "turns": self._turns(),
            "actions": self._actions(),
            "conversations": self._private_conversations(web_chats),
            "chats": map(_chat, self._chats(web_chats)),
            "usage": map(_usage, self._storage.backend.records(USAGE["user"], self._ref)),
        }
        others = (kind for kind in KINDS if kind not in HANDLED_BY_NAME)
        found |= {kind.name: self._whole(kind) for kind in others if "user" in kind.indexes}
        redacted: dict[str, Iterator[Record]] = {
            name: map(self._without_tokens, records) for name, records in found.items()
        }
        return redacted | {"files": self._files(actor_refs)}

    def _chats(self, web_chats: list[Conversation]) -> Iterator[StoredChat]:
        chats = self._storage.chats
        yield from chats.of_user(self._ref)
        found = (chats.get(conversation.id) for conversation in web_chats)
        yield from (chat for chat in found if chat and chat.user_ref != self._ref)

    def _files(self, actor_refs: list[str]) -> Iterator[Record]:
        files = self._storage.files
        for file in (each for ref in actor_refs for each in files.of_actor(ref)):
            if file.status == "saved" and files.is_needed(file, self._retention):
                encoded = None
                with suppress(FileNotFoundError), files.read(file) as content:
                    encoded = b64encode(content.read()).decode()
                yield {
                    "conversation": file.conversation.key,
                    "name": readable(file.name),
                    "media_type": readable(file.media_type),
                    "created_at": _iso(file.created_at),
                    "base64": encoded,
                }

    def _without_tokens(self, record: Record) -> Record:
        def is_ours(token: str) -> bool:
            action_id = tokens.action_id(self._store.key_prefix, token)
            return bool(self._storage.actions.get(action_id))

        shown: Record = decode(tokens.redact_real(json.dumps(record), is_ours))
        return shown

    def _whole(self, kind: Kind[Any]) -> Iterator[Record]:
        """Yield the user's records with all their fields, for a kind with no section of its own."""
        for record in self._storage.backend.records(kind["user"], self._ref):
            content = {name: readable(getattr(record, name)) for name in kind.content}
            where = {"conversation": record[0].key} if "conversation" in kind.fields else {}
            yield record._asdict() | content | where

    def _entries(self) -> Iterator[Record]:
        query = EntryQuery(self._scope, self.user_id, None, self._retention, newest_first=False)
        return map(_entry, self._storage.transcripts.find(query))

    def _private_conversations(self, web_chats: list[Conversation]) -> Iterator[Record]:
        """Yield the conversations that the user owns.

        Each has the entries that belong to no user, such as an operator's replies.
        """
        threads = self._storage.threads
        for conversation in self._storage.owners.conversations_of(self._ref) + web_chats:
            query = EntryQuery(self._scope, None, conversation, self._retention)
            found = self._storage.transcripts.find(query)
            yield {
                "conversation": conversation.key,
                "state": (state := threads.state(conversation)) and load_json(state.value),
                "subscribed": threads.is_subscribed(conversation),
                "transcripts": [_entry(entry) for entry in found if not entry.user_id][::-1],
            }

    def _turns(self) -> Iterator[Record]:
        turns, now = self._storage.turns, self._store.now()
        for turn in turns.of_user(self._ref):
            if (contents := turns.contents(turn.id)) and not turn.is_expired(now):
                yield _turn(turn) | self._own_part_of_turn(turn, contents)

    def _own_part_of_turn(self, turn: Turn, contents: TurnContents) -> Record:
        record: Record = {}
        with damage.passing_over(f"Part of turn {turn.id}"):
            payload = load_json(contents.payload)
            if turn.user_ref == self._ref:
                record["event"] = _without_quotes(payload["event"])
            if turn.subject_ref == self._ref:
                record["action"] = payload["action"]
            # Leave out the traceback, and the steps of a click on someone else's callback: they can
            # quote other people.
            if payload["user_id"] == self.user_id and turn.subject_ref in ("", self._ref):
                record |= {"context": payload["context"]} if "context" in payload else {}
                steps = in_order(contents.steps)
                record["steps"] = [step["result"] for step in steps if "result" in step]
        return record

    def _actions(self) -> Iterator[Record]:
        for action in self._storage.actions.of_user(self._ref):
            record = _action(action)
            # To someone who only decided it, the data is another user's.
            if action.user_ref == self._ref and (terms := Terms.unpack(action.terms)):
                record["data"] = terms.data
                record |= {} if terms.context is None else {"context": terms.context}
            yield record


def _iso(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat()


def _entry(stored: Entry) -> Record:
    entry = public(stored)
    return asdict(entry) | {"created_at": entry.created_at.isoformat()}


def _chat(chat: StoredChat) -> Record:
    return {
        "conversation": chat.key,
        "title": readable(chat.title) or None,
        "tenant": chat.tenant or None,
        **({"staff_reason": readable(chat.staff_reason)} if chat.staff_reason else {}),
        "created_at": _iso(chat.created_at),
        "updated_at": _iso(chat.updated_at),
    }


def _usage(total: UsageTotal) -> Record:
    row = usage.of_total(total)
    return asdict(row) | {
        "day": str(row.day),
        "cost": None if row.cost is None else f"{row.cost:f}",
    }


def _turn(turn: Turn) -> Record:
    return {
        "turn_id": turn.public_id,
        "conversation": turn.conversation.key,
        "status": turn.status,
        "queued_at": _iso(turn.queued_at),
    }


def _action(action: StoredAction) -> Record:
    return {
        "name": action.name,
        "conversation": action.conversation.key,
        "created_at": _iso(action.created_at),
        "expires_at": _iso(action.expires_at),
        "choice": action.choice or None,
        "decided_by": action.decided_by if action.decider_ref else None,  # Staff are not named.
        "decided_at": _iso(action.decided_at),
        "timed_out": has_timed_out(action),
    }


def _without_quotes(event: Record) -> Record:
    """An event without the messages that it replies to, which may be other people's."""
    own = {name: value for name, value in event.items() if name != "quote"}
    if "earlier" in own:
        own["earlier"] = [*map(_without_quotes, own["earlier"])]
    if own.get("platform") == "telegram" and isinstance(data := own.get("data"), dict):
        own["data"] = {name: value for name, value in data.items() if name not in _TELEGRAMS_QUOTES}
    return own
