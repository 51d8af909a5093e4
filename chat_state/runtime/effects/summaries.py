"""Removes an agent's summaries when a message that they may quote is changed or deleted.

A summary is anything that a run has made from the conversation's words: a provider's compaction, a
graph's state, or a step that holds either.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from chat_state.exceptions import MissingKey
from chat_state.runtime import events
from chat_state.runtime.effects.entries import (
    AGENT_NOTE,
    HAS_SUMMARY,
    IS_REMOVED,
    STATE,
    STEPS,
    has_summary,
)
from chat_state.runtime.effects.log import StepLog
from chat_state.runtime.events import decisions
from chat_state.runtime.events.click import ClickPayload
from chat_state.runtime.events.failure import FailurePayload, repacked
from chat_state.runtime.events.payload import Payload
from chat_state.runtime.events.terms import Terms, with_terms
from chat_state.stores import damage
from chat_state.stores.backend import Write
from chat_state.stores.changes import change
from chat_state.stores.chat.transcripts import TranscriptStorage
from chat_state.stores.chat.turns import TurnStorage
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
    Turn,
)
from chat_state.stores.storage import Storage

_OUTDATED = "outdated history"
"""The kind of the step that tells a turn that what it has read may have been changed or deleted."""
_REMOVED = {AGENT_NOTE: {IS_REMOVED: True}}
_WITH_APPROVALS = (ClickPayload.kind, FailurePayload.kind)
"""The kinds of turn whose payloads may hold the steps of an approval."""


def delete_history(storage: Storage, scope: Scope, user_id: str) -> int:
    """Delete and count a user's entries. Also delete their files, and whatever may quote them."""
    entries = storage.transcripts.find(EntryQuery(scope, user_id))
    conversations = {entry.conversation for entry in entries}
    with removed_around(storage, conversations, 0):  # One may have outlived an entry of theirs.
        for conversation in conversations:
            storage.chats.rename(conversation, "")
        count = storage.transcripts.delete(scope.user_ref(user_id))
    storage.chats.forget_user(scope.user_ref(user_id))
    for conversation in conversations:
        storage.files.tidy(conversation)
    return count


@contextmanager
def removed_around(
    storage: Storage, conversations: Collection[Conversation], since: float
) -> Iterator[None]:
    """Call ``remove_since`` before and after a block that changes or deletes messages.

    Before, since a call that is cut short and repeated no longer finds the old words. After, since
    a turn may have read them meanwhile.
    """
    for conversation in conversations:
        remove_since(storage, conversation, since)
    yield
    for conversation in conversations:
        remove_since(storage, conversation, since)


def remove_since(
    storage: Storage, conversation: Conversation, since: float, by_turn: str = ""
) -> None:
    """Remove the summaries that may quote a changed or deleted message from the time ``since``.

    A turn that has started, or that continues from an approval, may still write a summary, so it is
    first marked as outdated. The turn ``by_turn`` made the change before reading anything, and
    needs no mark. Nor does one that had failed before the message came.
    """
    removed = set[str]()
    # A turn that starts after the marks may still read a summary, so the last round removes none.
    while True:
        _mark_turns(storage.turns, conversation, since, by_turn)
        count = len(removed)
        for action in storage.actions.with_summaries(conversation):
            if action.created_at >= since:
                _withdraw(storage, conversation, action.id)
                removed.add(action.id)
        for entry in storage.transcripts.with_summaries(conversation):
            if entry.created_at >= since:
                _remove_summary(storage.transcripts, entry)
                removed.add(entry.id)
        if len(removed) == count:
            break
    storage.chats.forget_reason(conversation)  # A model may have written that too.


def remove_if_outdated(
    storage: Storage, conversation: Conversation, turn_id: str, action_id: str = ""
) -> None:
    """Remove the turn's summaries if ``remove_since`` has marked the turn as outdated.

    A turn calls this after it has written a summary, or the approval with ``action_id`` that
    has one.
    """
    if is_outdated(storage.turns, turn_id):
        if action_id:
            _withdraw(storage, conversation, action_id)
        for entry in storage.transcripts.with_summaries(conversation):
            if entry.turn_id == turn_id:
                _remove_summary(storage.transcripts, entry)


def with_removal(turns: TurnStorage, turn: Turn, writes: Change) -> Change:
    """Add to the change that fails a turn the removal of its summaries, if it is outdated.

    A failed turn may be kept for good. One that runs or awaits a retry needs its steps, and they
    go when it finishes.
    """
    ids = (*turn.merged.split(), turn.id)
    if not any(is_outdated(turns, id_) for id_ in ids):
        return writes
    steps = [write for id_ in ids for write in _step_removals(turns, id_)]
    payloads = {**writes.payloads}  # That of the failure's report, if any.
    with suppress(MissingKey):
        for id_, stored in (turns.payloads([turn.id]) | payloads).items():
            if emptied := repacked(events.for_listing(stored), _without_steps):
                payloads[id_] = emptied
    return writes._replace(payloads=payloads, other_writes=steps)


def is_outdated(turns: TurnStorage, turn_id: str) -> bool:
    """Whether ``remove_since`` has marked the turn."""
    return turns.has_step(digest(turn_id, _OUTDATED))


def _step_removals(turns: TurnStorage, turn_id: str) -> Iterator[Write]:
    """Yield the writes that take the results out of a turn's steps that may quote."""
    with suppress(MissingKey):
        contents = turns.contents(turn_id)
        for id_, stored in contents.steps.items() if contents else ():
            with damage.passing_over("A step"):
                if has_summary((record := load_json(stored)).get("result")):
                    yield turns.step_write(turn_id, Step(id_, dump(record | {"result": _REMOVED})))


def _without_steps(payload: Payload) -> Payload | None:
    """Return a click's payload without the steps of its approval. None if they quote nothing."""
    if not (isinstance(payload, ClickPayload) and has_summary(payload.data)):
        return None
    return replace(payload, data=payload.data | {STEPS: {}} | _REMOVED)


def _mark_turns(turns: TurnStorage, conversation: Conversation, since: float, by_turn: str) -> None:
    found = turns.all_in(conversation)
    earlier = (t for t in found if t.status == "failed" and (t.failed_at or 0) < since)
    unaffected = {by_turn, *(id_ for turn in earlier for id_ in (*turn.merged.split(), turn.id))}
    for turn in found:
        if (turn.attempt or turn.kind in _WITH_APPROVALS) and turn.id not in unaffected:
            id_ = digest(turn.id, _OUTDATED)
            turns.put_step(turn.id, Step(id_, dump(StepLog().record(_OUTDATED, id_))))
            turns.transact(conversation, partial(_after_mark, turns), turn.id)


def _after_mark(turns: TurnStorage, snapshot: Snapshot) -> tuple[None, Change | None]:
    """Remove the summaries of a marked turn if it has failed.

    If not, give the head a new version. A failure that has missed the mark then looks again.
    """
    if (turn := snapshot.turn) is None or turn.status != "failed":
        return None, turn and change(snapshot)
    return None, with_removal(turns, turn, change(snapshot, update=[(turn, turn)]))


def _withdraw(storage: Storage, conversation: Conversation, action_id: str) -> None:
    """Clear the saved steps of an approval that may quote the conversation.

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

    with suppress(MissingKey):
        storage.turns.transact(conversation, decide, action_id=action_id)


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
