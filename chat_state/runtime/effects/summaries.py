"""An agent's summary quotes what came before it, so it goes with any message that it covers."""

from collections.abc import Iterator, Set
from itertools import takewhile

from chat_state.runtime.effects.entries import AGENT_NOTE, HAS_SUMMARY
from chat_state.stores import damage
from chat_state.stores.codec import from_stored, load_json, store_json
from chat_state.stores.records import Conversation, Entry, EntryQuery, Scope
from chat_state.stores.storage import TranscriptStorage

Words = Set[tuple[float, str]]
"""The time and the text of each message that a model was told."""


def delete_history(transcripts: TranscriptStorage, scope: Scope, user_id: str) -> int:
    """Delete a user's entries, and count them. Other speakers' summaries of them go too."""
    first_said = {
        e.conversation: e.created_at for e in transcripts.find(EntryQuery(scope, user_id))
    }
    count = transcripts.delete(scope.user_ref(user_id))
    for conversation, since in first_said.items():
        remove_since(transcripts, conversation, since)
    return count


def remove_since(transcripts: TranscriptStorage, conversation: Conversation, since: float) -> None:
    """Remove those that anyone's turn has written in the conversation since that time."""
    for summary in [*filter(_has_summary, _since(transcripts, conversation, since))]:
        if (own := as_its_users(transcripts, summary)) and own.role == "tool":
            transcripts.remove(None, own)
        elif own:  # A reply keeps its text, and loses the framework's form of it.
            data = load_json(own.data)
            data[AGENT_NOTE] |= {"parts": [], "framework": None, HAS_SUMMARY: False}
            transcripts.replace(None, own._replace(data=store_json(data)))


def remove_if_outdated(
    transcripts: TranscriptStorage, conversation: Conversation, covered: Words
) -> None:
    """Call this after writing one. A message that it covers may have gone or changed meanwhile."""
    if covered:
        since = min(covered)[0] - 1
        present = _since(transcripts, conversation, since)
        if covered - {(entry.created_at, from_stored(entry.text)) for entry in present}:
            remove_since(transcripts, conversation, since)


def as_its_users(transcripts: TranscriptStorage, entry: Entry) -> Entry | None:
    """An entry of a conversation's, with the position by which it can be changed."""
    where = entry.conversation
    query = EntryQuery(
        where.in_scope, entry.user_id or None, owner_ref=where.owner_ref(entry.user_id)
    )
    return next((each for each in transcripts.find(query) if each.step_id == entry.step_id), None)


def _since(
    transcripts: TranscriptStorage, conversation: Conversation, since: float
) -> Iterator[Entry]:
    newest_first = transcripts.find(EntryQuery(conversation.in_scope, None, conversation))
    return takewhile(lambda entry: entry.created_at >= since, newest_first)


def _has_summary(entry: Entry) -> bool:
    with damage.passing_over("The data of an entry"):
        data = load_json(entry.data) if entry.data else None
        note = data.get(AGENT_NOTE) if isinstance(data, dict) else None
        return isinstance(note, dict) and bool(note.get(HAS_SUMMARY))
    return False
