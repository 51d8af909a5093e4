"""An agent's summary quotes what came before it, so it goes with any message that it covers."""

from collections.abc import Set
from contextlib import suppress
from itertools import takewhile

from chat_state.exceptions import MissingKey
from chat_state.runtime.effects.entries import AGENT_NOTE, HAS_SUMMARY, has_summary
from chat_state.stores import damage
from chat_state.stores.chat.transcripts import TranscriptStorage
from chat_state.stores.codec import dump, load_json, readable
from chat_state.stores.records import Conversation, Entry, EntryQuery, Scope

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
    for entry in transcripts.with_summaries(conversation):
        if entry.created_at >= since:
            _remove_summary(transcripts, entry)


def remove_if_outdated(
    transcripts: TranscriptStorage, conversation: Conversation, covered: Words
) -> None:
    """Call this after writing one. A message that it covers may have gone or changed meanwhile."""
    if covered:
        since = min(covered)[0] - 1
        newest_first = transcripts.find(EntryQuery(conversation.in_scope, None, conversation))
        present = takewhile(lambda entry: entry.created_at >= since, newest_first)
        if covered - {(entry.created_at, readable(entry.text)) for entry in present}:
            remove_since(transcripts, conversation, since)


def _remove_summary(transcripts: TranscriptStorage, entry: Entry) -> None:
    """A reply keeps its text, and loses the framework's form of it, or data that no key opens."""
    kept = ""
    with damage.passing_over("The data of an entry"), suppress(MissingKey):
        if not has_summary(data := load_json(entry.data)):
            return
        data[AGENT_NOTE] |= {"parts": [], "framework": None, HAS_SUMMARY: False}
        kept = dump(data)
    if entry.role == "tool":
        transcripts.remove(None, entry)
    else:
        transcripts.replace(None, entry._replace(data=kept, summary_in=""))
