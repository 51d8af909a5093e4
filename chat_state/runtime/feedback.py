"""A reader's score and comment on a reply. They are part of its entry, and go when it does."""

from chat_state import signals
from chat_state.runtime.events.fields import check_text
from chat_state.runtime.setup import Setup
from chat_state.runtime.transcripts import public
from chat_state.stores.records import Conversation


def give(
    setup: Setup, conversation: Conversation, entry_id: str, score: int | None, comment: str
) -> bool:
    """Save a score and a comment on an entry. Returns False if the entry is gone.

    Repeating the same feedback, as a retried request does, changes nothing.
    """
    transcripts, comment = setup.storage.transcripts, check_text(comment).strip()
    for entry in transcripts.get(conversation, [entry_id]):
        if (entry.score, entry.comment) == (score, comment):
            return True
        rated_at = setup.store.now() if score else None
        if not transcripts.update(None, entry, score=score, comment=comment, rated_at=rated_at):
            return False
        setup.turns.mark_changed(conversation)
        rated = public(entry._replace(score=score, comment=comment))
        about = {"conversation": conversation.key, "turn_id": rated.turn_id, "entry": rated}
        setup.notify(signals.feedback_given, score=score, comment=comment, **about)
        return True
    return False
