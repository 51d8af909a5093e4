"""Removes an agent's summaries when a message that they may quote is changed or deleted."""

from contextlib import suppress

from chat_state.exceptions import MissingKey
from chat_state.runtime.effects.entries import AGENT_NOTE, HAS_SUMMARY, STATE, STEPS, has_summary
from chat_state.runtime.effects.log import StepLog
from chat_state.runtime.events import decisions
from chat_state.runtime.events.click import ClickPayload
from chat_state.runtime.events.terms import Terms, with_terms
from chat_state.stores import damage
from chat_state.stores.changes import change
from chat_state.stores.chat.transcripts import TranscriptStorage
from chat_state.stores.codec import dump, load_json
from chat_state.stores.ids import digest
from chat_state.stores.records import (
    Change,
    Conversation,
    Entry,
    EntryQuery,
    Scope,
    Snapshot,
    Step,
)
from chat_state.stores.storage import Storage

_OUTDATED = "outdated history"
"""The kind of the step that tells a turn that what it has read may have been changed or deleted."""


def delete_history(storage: Storage, scope: Scope, user_id: str) -> int:
    """Delete and count a user's entries. Also delete their files, and whatever may quote them."""
    entries = storage.transcripts.find(EntryQuery(scope, user_id))
    conversations = {entry.conversation for entry in entries}
    count = storage.transcripts.delete(scope.user_ref(user_id))
    storage.chats.forget_user(scope.user_ref(user_id))
    for conversation in conversations:
        remove_since(storage, conversation, 0)  # A summary may have outlived an entry of theirs.
        storage.chats.rename(conversation, "")
        storage.files.tidy(conversation)
    return count


def remove_since(
    storage: Storage, conversation: Conversation, since: float, by_turn: str = ""
) -> None:
    """Remove the summaries that may quote a changed or deleted message from the time ``since``.

    A turn that has started, or that continues from an approval, may still write a summary, so it is
    first marked as outdated. The turn ``by_turn`` made the change before reading anything, and
    needs no mark.
    """
    _withdraw_quoting(storage, conversation, since)
    for turn in storage.turns.all_in(conversation):
        if (turn.attempt or turn.kind == ClickPayload.kind) and turn.id != by_turn:
            id_ = digest(turn.id, _OUTDATED)
            storage.turns.put_step(turn.id, Step(id_, dump(StepLog().record(_OUTDATED, id_))))
    for entry in storage.transcripts.with_summaries(conversation):
        if entry.created_at >= since:
            _remove_summary(storage.transcripts, entry)
    storage.chats.forget_reason(conversation)  # A model may have written that too.


def remove_if_outdated(storage: Storage, conversation: Conversation, turn_id: str) -> None:
    """Remove the turn's summaries if ``remove_since`` has marked the turn as outdated.

    A turn calls this after it has written a summary, or an approval that has one.
    """
    if storage.turns.has_step(digest(turn_id, _OUTDATED)):
        _withdraw_quoting(storage, conversation, 0)
        for entry in storage.transcripts.with_summaries(conversation):
            if entry.turn_id == turn_id:
                _remove_summary(storage.transcripts, entry)


def _withdraw_quoting(storage: Storage, conversation: Conversation, since: float) -> None:
    """Clear the saved steps of the approvals that may quote the conversation.

    An approval cannot go on without its steps, so an open one expires.
    """

    def decide(snapshot: Snapshot) -> tuple[None, Change | None]:
        if not (snapshot.action and (terms := Terms.unpack(snapshot.action.terms))):
            return None, None
        data = terms.data | {STEPS: {}, AGENT_NOTE: {}}
        action = with_terms(snapshot.action, data=data)._replace(summary_in="")
        if decisions.open_action(snapshot):
            return None, decisions.expire(storage.turns, snapshot, [action])
        return None, change(snapshot, actions=[action])

    for action in storage.actions.with_summaries(conversation):
        if action.created_at >= since:
            with suppress(MissingKey):
                storage.turns.transact(conversation, decide, action_id=action.id)


def _remove_summary(transcripts: TranscriptStorage, entry: Entry) -> None:
    """Remove the summary from an entry. A tool's entry is deleted.

    A reply keeps its text, and loses the framework's form of it, or data that no key opens.
    """
    kept = ""
    with damage.passing_over("The data of an entry"), suppress(MissingKey):
        if not has_summary(data := load_json(entry.data)):
            return
        data[AGENT_NOTE] |= {"parts": [], "framework": None, HAS_SUMMARY: False}
        data[AGENT_NOTE].pop(STATE, None)
        kept = dump(data)
    if entry.role == "tool":
        transcripts.remove(None, entry)
    else:
        transcripts.update(None, entry, data=kept, summary_in="")
