"""One user's transcripts, stored turns and actions: export and erasure."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from chat_state.exceptions import MissingKey
from chat_state.log import logger
from chat_state.runtime.effects import summaries
from chat_state.runtime.engine import dependents, recovery, relay, transitions
from chat_state.runtime.events.fields import identifier
from chat_state.runtime.events.payload import Payload
from chat_state.runtime.events.terms import Terms, with_terms
from chat_state.runtime.setup import Setup, all_setups
from chat_state.runtime.upkeep import conversations, edits
from chat_state.runtime.upkeep.export import Export, Record
from chat_state.runtime.upkeep.operations import change_turn
from chat_state.stores import StateStore
from chat_state.stores.changes import change
from chat_state.stores.chat import upkeep
from chat_state.stores.chat.usage import Spender
from chat_state.stores.kinds import ACTION, HANDLED_BY_NAME, KINDS
from chat_state.stores.outbox import Outbox
from chat_state.stores.records import (
    Change,
    Conversation,
    EntryQuery,
    Scope,
    Snapshot,
    StoredAction,
    Turn,
)
from chat_state.stores.storage import Storage


class UserData(NamedTuple):
    """What one channel has stored about one user."""

    store: StateStore
    scope: Scope
    user_id: str
    setup: Setup | None = None
    """None if the channel was removed, or has another store now."""

    @classmethod
    def in_channel(cls, setup: Setup, user_id: str) -> "UserData":
        return cls(setup.store, setup.scope, identifier(user_id, "user_id"), setup)

    @classmethod
    def in_removed_channel(cls, store: StateStore, channel: str, user_id: str) -> "UserData":
        """The user's data in a channel that was removed, of which only the name is known."""
        return cls(store, Scope.of(store.key_prefix, channel), identifier(user_id, "user_id"))

    @property
    def _ref(self) -> str:
        return self.scope.user_ref(self.user_id)

    @property
    def _storage(self) -> Storage:
        """The storage, with the channel's old records converted.

        ``migrate`` has not converted a removed channel, so this may take long.
        """
        self.store.storage.conversion.complete(self.scope, may_take_long=self.setup is None)
        return self.store.storage

    def export(self) -> Record:
        sections = {name: list(records) for name, records in self.sections().items()}
        return {"channel": self.scope.channel, "user_id": self.user_id, **sections}

    def sections(self) -> dict[str, Iterator[Record]]:
        """The export's lists, each read as it is iterated."""
        retention = self.setup.rules.retention if self.setup else None
        export = Export(self.store, self._storage, self.scope, self.user_id, retention)
        actors = self._actors()
        return export.sections(self._web_actor_refs(actors), self._unowned_web_chats(actors))

    def is_empty(self) -> bool:
        """Whether an export would have no record."""
        return not any(next(records, None) for records in self.sections().values())

    def erase(self) -> dict[str, int]:
        """Erase the user's data, and count each kind.

        Other people's turns that waited behind the user's then go on.
        """
        counts, others = self._erase()
        if self.setup:
            recovery.proceed_all(self.setup, others)
        return counts

    def _erase(self) -> tuple[dict[str, int], list[Conversation]]:
        storage = self._storage
        if self.setup:
            relay.catch_up([self.setup])
        # Erase the outbox items that could not be applied, as in a removed channel or under a lost
        # key.
        unsent = Outbox(self.store).erase(self.scope.id, user_ref=self._ref)
        # Do this while the records that name the user's actors exist, so that an erasure which is
        # cut short can be repeated.
        disallowed = self._leave_allowed_lists(actors := self._actors())
        for conversation in self._unowned_web_chats(actors):
            storage.owners.note(conversation, self._ref, None)
        for platform, actor in actors:
            with suppress(MissingKey):  # The edits are unreadable too, and expire in minutes.
                edits.erase_early_edits(self.store, self.scope, platform, actor)
        storage.usage.note_erasure(spender := Spender(self.scope, user_id=self.user_id))
        # Turns go first: that fences off a running one, which could otherwise write again.
        turns, actions = self._erase_turns(), self._erase_actions()
        if late := self._erase_turns():  # From a click that came before its action was gone.
            turns, actions = turns | late, actions + self._erase_actions()
        entries = summaries.delete_history(storage, self.scope, self.user_id)
        for actor_ref in self._web_actor_refs(actors):
            storage.files.erase_without_message(actor_ref)
        storage.usage.forget_user(spender)
        kinds = (kind for kind in KINDS if kind not in HANDLED_BY_NAME)
        others = upkeep.erase_user(storage.backend, self._ref, kinds)
        counts = {
            "transcripts": entries,
            "turns": len(turns) + unsent,
            "actions": disallowed + actions,
        } | {kind.name: count for kind, count in others.items()}
        private = storage.owners.conversations_of(self._ref)
        for conversation in private:
            rest = conversations.erase(self.store, conversation)
            counts = {kind: count + rest.get(kind, 0) for kind, count in counts.items()}
        for conversation in {turn.conversation for turn in turns.values()}:
            storage.turns.forget_head_if_idle(conversation)
        return counts, [*{turn.conversation for turn in turns.values()} - {*private}]

    def _erase_actions(self) -> int:
        """Delete the user's actions, and take the user's name off those that they decided."""
        own = upkeep.erase_user(self._storage.backend, self._ref, [ACTION])[ACTION]
        return own + self._storage.actions.forget_decider(self._ref)

    def _erase_turns(self) -> dict[str, Turn]:
        """Erase the user's turns, and return them by id.

        This repeats until none is left, since a running turn can set a timer up to the last moment.
        """
        turns, erased = self._storage.turns, dict[str, Turn]()
        while found := {t.id: t for t in turns.of_user(self._ref) if erased.get(t.id) != t}:
            for turn in found.values():  # Some go with another, as a merged message does.
                change_turn(turns, turn.conversation, turn.id, self._erasing)
            erased |= found
        return erased

    def _erasing(self, snapshot: Snapshot, turn: Turn) -> Change:
        """The change that erases one turn.

        The turn of another user's approval stays, and loses only who decided it.
        """
        turns = self._storage.turns
        if turn.subject_ref not in ("", self._ref):
            payload = self._payload_of(turn)
            if payload and self.scope.user_ref(payload.user_id) == turn.subject_ref:
                return transitions.disown(snapshot, turn, payload)
        return dependents.finish(turns, snapshot, turn)

    def _payload_of(self, turn: Turn) -> Payload | None:
        """The turn's payload, or None if no key opens it."""
        with suppress(MissingKey):
            return dependents.payload_of(self._storage.turns, turn)
        return None

    def _leave_allowed_lists(self, actors: set[tuple[str, str]]) -> int:
        """Remove these actors from each action's ``allowed`` list.

        Returns how many actions changed, without those that the rest of the erasure counts.
        """
        storage, changed = self._storage, set[str]()
        for platform, actor in actors:
            for action in storage.actions.allowing(self.scope, actor):
                if _is_allowed(action, platform, actor):
                    disallow = partial(_disallowing, actor)
                    if storage.turns.transact(action.conversation, disallow, action_id=action.id):
                        changed.add(action.id)
                    storage.actions.forget_allowed(action, actor)
        changed -= {action.id for action in storage.actions.of_user(self._ref)}
        return len(changed)

    def _web_actor_refs(self, actors: set[tuple[str, str]]) -> list[str]:
        return [self.scope.actor_ref(actor) for platform, actor in actors if platform == "web"]

    def _unowned_web_chats(self, actors: set[tuple[str, str]]) -> list[Conversation]:
        """These actors' web chats that have no owner yet, and no entry of another user's."""
        storage = self._storage

        def is_only_theirs(conversation: Conversation) -> bool:
            entries = storage.transcripts.find(EntryQuery(self.scope, None, conversation))
            return all(entry.user_id in ("", self.user_id) for entry in entries)

        refs = (self.scope.web_ref(actor) for platform, actor in actors if platform == "web")
        found = (each for ref in refs for each in storage.owners.web_chats_without_owner(ref))
        return [*filter(is_only_theirs, found)]

    def _actors(self) -> set[tuple[str, str]]:
        """Each platform and actor that is known to be this user."""
        platform, _, actor = self.user_id.partition(":")
        in_any_store = (each for each in all_setups() if each.name == self.scope.channel)
        has_own_ids = (setup := self.setup or next(in_any_store, None)) and setup.identify_user
        found = set() if has_own_ids else {(platform, actor)}
        if self.setup is None or has_own_ids:
            entries = self._storage.transcripts.find(EntryQuery(self.scope, self.user_id))
            found |= {(entry.platform, entry.actor) for entry in entries}
            turns = self._storage.turns.of_user(self._ref)
            own = (self._payload_of(turn) for turn in turns if turn.user_ref == self._ref)
            found |= {(each.event.platform, each.event.actor or "") for each in own if each}
        return {(platform, actor) for platform, actor in found if actor}


def _is_allowed(action: StoredAction, platform: str, actor: str) -> bool:
    try:
        terms = Terms.unpack(action.terms)
    except MissingKey:
        logger.error("No key opens action %s, so an erasure has left its terms.", action.id)
        return False
    return bool(terms and terms.platform in (None, platform) and actor in (terms.allowed or ()))


def _disallowing(actor: str, snapshot: Snapshot) -> tuple[bool, Change | None]:
    terms = snapshot.action and Terms.unpack(snapshot.action.terms)
    if not (snapshot.action and terms and actor in (allowed := terms.allowed or [])):
        return False, None
    left = [each for each in allowed if each != actor]
    return True, change(snapshot, actions=[with_terms(snapshot.action, allowed=left)])


def stream_export(user_id: str, by_channel: Iterable[UserData]) -> Iterator[str]:
    """Yield the user's export as one JSON document, a record at a time."""
    yield f'{{"user_id": {json.dumps(user_id)}, "channels": ['
    for number, data in enumerate(by_channel):
        yield f'{"," if number else ""}\n{{"channel": {json.dumps(data.scope.channel)}'
        for name, records in data.sections().items():
            yield f',\n"{name}": ['
            for index, record in enumerate(records):
                yield f"{',' if index else ''}\n  {json.dumps(record)}"
            yield "]"
        yield "}"
    yield "]}\n"
