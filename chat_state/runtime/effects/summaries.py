"""An agent's summary quotes what came before it, so it goes with any message that it covers."""

from itertools import takewhile

from chat_state.runtime.effects.entries import AGENT_NOTE, SUMMARY
from chat_state.stores import damage
from chat_state.stores.codec import load_json
from chat_state.stores.records import Conversation, Entry, EntryQuery, Scope
from chat_state.stores.storage import TranscriptStorage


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
    newest_first = transcripts.find(EntryQuery(conversation.in_scope, None, conversation))
    recent = takewhile(lambda entry: entry.created_at >= since, newest_first)
    for summary in [*filter(_is_summary, recent)]:
        if own := as_its_users(transcripts, summary):
            transcripts.remove(None, own)


def as_its_users(transcripts: TranscriptStorage, entry: Entry) -> Entry | None:
    """An entry of a conversation's, with the position by which it can be changed."""
    where = entry.conversation
    query = EntryQuery(
        where.in_scope, entry.user_id or None, owner_ref=where.owner_ref(entry.user_id)
    )
    return next((each for each in transcripts.find(query) if each.step_id == entry.step_id), None)


def _is_summary(entry: Entry) -> bool:
    with damage.passing_over("The data of an entry"):
        data = load_json(entry.data) if entry.role == "tool" and entry.data else None
        note = data.get(AGENT_NOTE) if isinstance(data, dict) else None
        return isinstance(note, dict) and note.get("mark") == SUMMARY
    return False
