from collections.abc import Iterator
from typing import Any

from chat_state.stores import damage
from chat_state.stores.codec import decode, dump
from chat_state.stores.packing import pack, unpack
from chat_state.stores.records import DECISION_FIELDS, Conversation, Fence, Scope, StoredAction
from chat_state.stores.redis.client import OnClient, named, records
from chat_state.stores.storage import ActionStorage


def to_action(found: list[Any] | None) -> StoredAction | None:
    """From what ``action_json`` gives."""
    with damage.passing_over("An action"):
        if found:
            fixed, changing = found
            changing["decided_by"], changing["decider_ref"] = changing.pop("by")
            return unpack(StoredAction, fixed, **changing)
    return None


def undecided(action: StoredAction) -> str:
    """The JSON of the fields that no script sets."""
    return dump(pack(action, without=("created_at", *DECISION_FIELDS)))


class Actions(OnClient, ActionStorage):
    """A hash for each action, and a set for each user's."""

    def add(self, fence: Fence | None, action: StoredAction, ttl: float) -> None:
        fixed, where = undecided(action), named(action.conversation)
        self._client.run_fenced("action_add", fence, *where, action.id, fixed, action.user_ref, ttl)

    def of_user(self, user_ref: str) -> Iterator[StoredAction]:
        return self._live(f"actions-of:{user_ref}")

    def open_in(self, conversation: Conversation) -> Iterator[StoredAction]:
        return (a for a in self._live(f"actions-in:{conversation.id}") if a.decided_at is None)

    def _live(self, index: str) -> Iterator[StoredAction]:
        now, seen = self._client.now(), set[bytes]()
        for page in self._client.scan("SSCAN", index):
            found = records(self._client.run("action_read", *(set(page) - seen)))
            seen.update(page)
            actions = filter(None, map(to_action, found))
            yield from (action for action in actions if action.expires_at > now)

    def containing(self, scope: Scope, text: str) -> Iterator[StoredAction]:
        for page in self._client.scan("ZSCAN", "expiring-actions"):
            found = filter(
                None, map(to_action, records(self._client.run("action_read", *page[::2])))
            )
            yield from (a for a in found if a.conversation.scope == scope.id and text in a.terms)

    def erase(self, user_ref: str) -> int:
        return sum(self._client.run_until_done("action_erase", user_ref))

    def conversations(self, scope: Scope) -> Iterator[str]:
        return (decode(key) for _, key in self._client.listed("HSCAN", f"with-actions:{scope.id}"))

    def erase_conversation(self, conversation: Conversation) -> int:
        return sum(
            self._client.run_until_done("action_erase_in", conversation.id, conversation.scope)
        )

    def sweep(self, batch_size: int, dry_run: bool) -> Iterator[int]:
        now = self._client.now()
        if dry_run:
            yield self._client.send("ZCOUNT", f"{self._prefix}expiring-actions", "-inf", now)
        else:
            yield from self._client.run_until_done("action_sweep", now, batch=batch_size)
