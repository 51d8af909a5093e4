"""Keeps only the newest approval of a name open, for each user in a conversation."""

from typing import Any

from chat_state.runtime.effects.base import Context, Effect
from chat_state.runtime.effects.log import Record
from chat_state.runtime.events import decisions
from chat_state.runtime.events.terms import Terms
from chat_state.stores.ids import digest
from chat_state.stores.records import Change, Snapshot, StoredAction


class Replacements(Effect[StoredAction]):
    """Expires the approvals that a newer one replaces.

    This is never undone: the user may have been told that the request is withdrawn.
    """

    kind = "replacement"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        earlier = self._log.unreached_of(self.kind)
        self.posts: list[Any] = [post for record in earlier for post in record["posts"]]
        """The messages with the buttons of the approvals that this turn has ended."""

    def keep_newest(self, name: str) -> None:
        """Expire all but the newest of this user's open approvals with this name.

        Call this after making an approval. If two turns do so at once, the later sees both.
        """
        storage = self._storage.actions
        found = self._log.read(lambda: [*storage.open_in(self._conversation)])
        ours = [action for action in found if action.name == name and self._is_ours(action)]
        for action in sorted(ours, key=lambda action: (action.created_at, action.id))[:-1]:
            self.perform(action)

    def identify(self, request: StoredAction) -> str:
        return digest(self._log.turn_id, self.kind, request.id)

    def apply(self, request: StoredAction, call: str) -> Record | None:
        def transition(snapshot: Snapshot) -> Change | None:
            action = decisions.open_action(snapshot)
            return action and decisions.expire(self._storage.turns, snapshot, [action])

        terms = Terms.unpack(request.terms)
        record = self._log.record(self.kind, call, posts=[*terms.posts] if terms else [])
        if not self._change_turns(transition, record, action_id=request.id):
            return None
        self.posts += record["posts"]
        return record

    def _is_ours(self, action: StoredAction) -> bool:
        terms, (user_id, actor, *_) = Terms.unpack(action.terms), self._speaker
        if not (terms and terms.is_approval):
            return False
        is_same_user = action.user_ref == self._setup.scope.user_ref(user_id)
        return is_same_user and (user_id is not None or terms.actor == actor)
