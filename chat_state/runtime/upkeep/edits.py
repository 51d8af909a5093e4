"""An author's edit or deletion of a message that is queued, answered, or yet to arrive."""

from collections.abc import Iterator
from typing import Any

from chat_state.runtime import events
from chat_state.runtime.effects import summaries
from chat_state.runtime.effects.entries import message_ref, message_step
from chat_state.runtime.engine import dependents, transitions, workers
from chat_state.runtime.engine.admission import early_edit_key
from chat_state.runtime.events.failure import repacked
from chat_state.runtime.events.fields import check_size
from chat_state.runtime.events.message import MESSAGE, Message, MessagePayload, original_id
from chat_state.runtime.events.payload import Payload
from chat_state.runtime.setup import Setup
from chat_state.runtime.upkeep import operations
from chat_state.stores import StateStore
from chat_state.stores.changes import change
from chat_state.stores.codec import load_json
from chat_state.stores.ids import digest, nonce
from chat_state.stores.records import Change, Conversation, Entry, Scope, Snapshot, Turn

# Past Slack's last try to deliver a message, which comes after about six minutes.
_EARLY_BY = 600.0
_MOST_EARLY = 20
LAST_EDIT_TTL = 600.0
_BLANK = {"text": "", "data": None, "files": (), "quote": None}


class MessageEdit:
    def __init__(
        self,
        setup: Setup,
        key: str,
        id_: str,
        platform: str,
        changes: dict[str, Any] | None,
        actor: str | None = None,
    ) -> None:
        """With no ``changes`` to its fields, the message is deleted."""
        check_size(
            message := Message(
                id=id_, conversation=key, platform=platform, actor=actor, **changes or {}
            )
        )
        self._setup, self._changes = setup, changes and changes | {"text": message.text}
        self._conversation = setup.scope.conversation(message.conversation)
        self._id, self._platform = message.id, message.platform
        self._actor = message.actor
        self._ref = message_ref(self._conversation, self._platform, self._id)

    def apply(self) -> bool:
        """Edit or delete the message, and say whether it was found.

        It may be found under its own id, or under that of a regeneration.
        """
        turn_ids = [self._conversation.turn_id(self._platform, id_) for id_ in self._ids()]
        found = [
            _TurnEdit(self._setup, self._conversation, turn_id, self._ref, self._changes).apply()
            for turn_id in turn_ids
        ]
        if self._actor and self._changes and not any(found):
            key = _early_edits_key(self._setup.scope, self._platform, self._actor)
            self._setup.store.list_append(key, turn_ids[-1], ttl=_EARLY_BY)
        if any(found) and self._changes is None:
            self._setup.storage.files.tidy(self._conversation)
        return any(found)

    def _ids(self) -> list[str]:
        """The ids of the message's regenerations, and then its own.

        A regeneration comes first, since its turn would append the old words again.
        """
        is_page = self._setup.shows_transcript(self._conversation.key)
        known = self._ids_on_page() if is_page else ()
        return [*{id_ for id_ in known if id_ != original_id(id_) == self._id}, self._id]

    def _ids_on_page(self) -> Iterator[str]:
        """Yield the ids of a web chat's queued messages, and of this message's entries.

        The queue is read first, so a message that leaves it meanwhile is in the transcript.
        """
        setup, conversation = self._setup, self._conversation
        for turn in setup.turns.unfinished(conversation):
            for turn_id in (*turn.merged.split(), turn.id):
                if events.holds_message(turn) and (contents := setup.turns.contents(turn_id)):
                    yield events.for_listing(contents.payload).event.id
        for entry in setup.storage.transcripts.of_message(self._ref, setup.rules.retention):
            data = load_json(entry.data) if entry.data else None
            if isinstance(data, dict) and isinstance(details := data.get(MESSAGE), dict):
                yield str(details.get("id", ""))


def erase_early_edits(store: StateStore, scope: Scope, platform: str, actor: str) -> None:
    """Delete this actor's edits of the messages that have not arrived."""
    for turn_id in store.list_range(key := _early_edits_key(scope, platform, actor)):
        store.delete(early_edit_key(turn_id))
    store.list_delete(key)


def _early_edits_key(scope: Scope, platform: str, actor: str) -> str:
    """The key of the list of turn ids for which this actor has sent early edits."""
    return f"chat_state:edits:{digest(scope.id, platform, actor)}"


def last_edit_key(conversation: Conversation) -> str:
    """The key of a value that changes when a web chat's queued message does.

    The value holds no content.
    """
    return f"chat_state:edited:{conversation.id}"


class _TurnEdit:
    """Edits or deletes the message of one turn, in the stored turn and in the transcript."""

    def __init__(
        self,
        setup: Setup,
        conversation: Conversation,
        turn_id: str,
        ref: str,
        changes: dict[str, Any] | None,
    ) -> None:
        self._setup, self._conversation = setup, conversation
        self._turn_id, self._ref, self._changes = turn_id, ref, changes

    def apply(self) -> bool:
        """Edit or delete the message, and say whether it was found.

        The turn is changed before the entry, so that no rerun undoes the edit.
        """
        setup, conversation = self._setup, self._conversation
        entry = self._entry()
        turn = setup.turns.transact(
            conversation, lambda snapshot: self._decide(snapshot, bool(entry)), self._turn_id
        )
        if turn and setup.shows_transcript(conversation.key):
            setup.store.set(last_edit_key(conversation), nonce(), LAST_EDIT_TTL)
            setup.turns.mark_changed(conversation)
        if turn and not entry:
            self._restart_if_about_to_append()
        if entry := entry or self._entry():
            self._change_entry(entry)
        if turn:
            workers.start(setup)
            setup.wake(conversation)
        return bool(turn or entry)

    # The message's turn

    def _decide(self, snapshot: Snapshot, has_entry: bool) -> tuple[Turn | None, Change | None]:
        if (turn := snapshot.turn) is None:
            is_past = has_entry or snapshot.event_finished
            return None, None if is_past else self._keep_for_its_arrival(snapshot)
        if not events.holds_message(turn):
            return None, None
        turns = self._setup.turns
        reports = turns.find([transitions.report_id(turn)]) if turn.failure_reported else []
        if self._changes is None and turn.status != "running" and not turn.merged:
            return turn, dependents.finish(turns, snapshot, turn, *reports)
        put = [(each, each, stored) for each in (turn, *reports) if (stored := self._edited(each))]
        return turn, self._setup.rules.mode.timed(snapshot, change(snapshot, put=put))

    def _edited(self, turn: Turn) -> str | None:
        contents = self._setup.turns.contents(turn.id)
        return repacked(events.for_listing(contents.payload), self._with_edit) if contents else None

    def _with_edit(self, payload: Payload) -> Payload | None:
        if not isinstance(payload, MessagePayload):
            return None
        return payload.with_edit(self._changes or _BLANK)

    def _keep_for_its_arrival(self, snapshot: Snapshot) -> Change:
        if self._changes is None:
            self._setup.store.delete(early_edit_key(self._turn_id))
            ttl = max(self._setup.rules.dedup_ttl, _EARLY_BY)
            return change(
                snapshot, finish=[Turn(self._conversation, self._turn_id, "waiting", dedup_ttl=ttl)]
            )
        self._setup.store.set(early_edit_key(self._turn_id), self._changes, _EARLY_BY)
        head = change(snapshot).head
        ids = [*dict.fromkeys([self._turn_id, *head.early_edits.split()])][:_MOST_EARLY]
        expires_at = max(head.expires_at, snapshot.now() + _EARLY_BY)
        return Change(head._replace(early_edits=" ".join(ids), expires_at=expires_at))

    def _restart_if_about_to_append(self) -> None:
        """Release a running turn that has read the old words, but has yet to append them."""
        turns = self._setup.turns
        for turn in turns.unfinished(self._conversation):
            is_its = self._turn_id in (turn.id, *turn.merged.split()) and turn.status == "running"
            if is_its and turn.user_ref and self._setup.rules.keeps_transcripts:
                contents = turns.contents(turn.id)
                if contents and message_step(self._turn_id) not in contents.steps:
                    operations.release(turns, self._conversation, turn.id, turn.owner, None)

    # The message's transcript entry

    def _entry(self) -> Entry | None:
        entries = self._setup.storage.transcripts.of_message(self._ref, self._setup.rules.retention)
        return next((e for e in entries if e.step_id == message_step(self._turn_id)), None)

    def _change_entry(self, entry: Entry) -> None:
        storage = self._setup.storage
        if self._changes is None:
            with summaries.removed_around(storage, [self._conversation], entry.created_at):
                storage.transcripts.remove(None, entry)
        elif self._changes["text"] != entry.text:
            with summaries.removed_around(storage, [self._conversation], entry.created_at):
                storage.transcripts.update(None, entry, text=self._changes["text"])
        # An open page reads the transcript again when the head changes.
        if self._setup.shows_transcript(self._conversation.key):
            self._setup.turns.mark_changed(self._conversation)
