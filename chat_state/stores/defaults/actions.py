from collections.abc import Iterator

from chat_state.stores.defaults.fence import pass_fence
from chat_state.stores.defaults.index import Index, found_in, in_batches
from chat_state.stores.defaults.journal import Journaled, Name, Transaction
from chat_state.stores.packing import pack
from chat_state.stores.records import CHANGING_FIELDS, Conversation, Fence, Scope, StoredAction
from chat_state.stores.storage import ActionStorage

_ALL = ("actions",)


def read_action(tx: Transaction, action_id: str) -> StoredAction | None:
    return tx.record(StoredAction, "action", action_id)


def save_decision(tx: Transaction, action: StoredAction) -> None:
    if stored := read_action(tx, action.id):
        save_action(
            tx, stored._replace(**{name: getattr(action, name) for name in CHANGING_FIELDS})
        )


def _indexes(action: StoredAction) -> list[Name]:
    refs = filter(None, (action.user_ref, action.decider_ref, action.conversation.id))
    return [_ALL, *(("actions of", ref) for ref in refs)]


def save_action(tx: Transaction, action: StoredAction) -> None:
    tx.put(("action", action.id), pack(action))
    for name in _indexes(action):
        Index(tx, *name).add(action.id)


def _remove(tx: Transaction, action: StoredAction) -> None:
    tx.delete("action", action.id)
    for name in _indexes(action):
        Index(tx, *name).remove(action.id)


def _of(tx: Transaction, ref: str) -> list[StoredAction]:
    return list(filter(None, (read_action(tx, id_) for id_ in Index(tx, "actions of", ref))))


class Actions(Journaled, ActionStorage):
    def add(self, fence: Fence | None, action: StoredAction, ttl: float) -> None:
        with self._journal.transaction() as tx:
            pass_fence(tx, fence)
            save_action(tx, action._replace(created_at=tx.now, expires_at=tx.now + ttl))

    def of_user(self, user_ref: str) -> list[StoredAction]:
        with self._journal.transaction() as tx:
            return [action for action in _of(tx, user_ref) if action.expires_at > tx.now]

    def open_in(self, conversation: Conversation) -> list[StoredAction]:
        with self._journal.transaction() as tx:
            actions = _of(tx, conversation.id)
            return [each for each in actions if each.expires_at > tx.now and not each.decided_at]

    def erase(self, user_ref: str) -> int:
        with self._journal.transaction() as tx:
            actions = _of(tx, user_ref)
            for action in actions:
                _remove(tx, action)
                if action.user_ref != user_ref:
                    save_action(tx, action._replace(decided_by="", decider_ref=""))
            return len(actions)

    def containing(self, scope: Scope, text: str) -> Iterator[StoredAction]:
        actions = found_in(self._journal, _ALL, read_action)
        return (a for a in actions if a.conversation.scope == scope.id and text in a.terms)

    def erase_conversation(self, conversation: Conversation) -> int:
        with self._journal.transaction() as tx:
            actions = _of(tx, conversation.id)
            for action in actions:
                _remove(tx, action)
            return len(actions)

    def sweep(self, batch_size: int, dry_run: bool) -> Iterator[int]:
        def visit(tx: Transaction, action_id: str) -> bool:
            action = read_action(tx, action_id)
            if action is None or action.expires_at > tx.now:
                return False
            if not dry_run:
                _remove(tx, action)
            return True

        return in_batches(self._journal, _ALL, batch_size, visit)
