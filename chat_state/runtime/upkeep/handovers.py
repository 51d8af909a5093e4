"""A person takes a conversation over, and hands it back."""

from chat_state.runtime.effects.lease import tell_holder
from chat_state.runtime.engine import recovery, transitions
from chat_state.runtime.events import kind_of
from chat_state.runtime.events.fields import identifier
from chat_state.runtime.setup import Setup
from chat_state.runtime.upkeep import failed, operations
from chat_state.runtime.upkeep.stopping import keep_what_was_shown
from chat_state.stores.changes import change
from chat_state.stores.chat import chats
from chat_state.stores.ids import digest
from chat_state.stores.records import Change, Snapshot, Turn


def take_over(setup: Setup, key: str, staff: str) -> bool:
    """Give the conversation to a staff member.

    Returns False if another one has it. One commit names the person, and takes all unanswered
    messages from the handlers.
    """
    setup.check_keeps_transcripts()
    conversation = setup.scope.conversation(identifier(key, "conversation"))
    staff_ref = digest(staff := identifier(staff, "staff"))

    def messages() -> list[Turn]:
        return [turn for turn in setup.turns.unfinished(conversation) if kind_of(turn).is_message]

    def decide(snapshot: Snapshot) -> tuple[list[Turn] | None, Change | None]:
        if snapshot.head.staff_ref:
            return [] if snapshot.head.staff_ref == staff_ref else None, None
        writes = transitions.take_over(snapshot, taken := messages(), staff_ref)
        return taken, writes._replace(
            other_writes=[chats.entering_inbox(conversation, assignee=staff)]
        )

    if setup.shows_transcript(conversation.key):
        keep_what_was_shown(setup, [turn for turn in messages() if turn.attempt])
    if (taken := setup.turns.transact(conversation, decide)) is None:
        return False
    for turn in taken:
        tell_holder(turn.owner)
    for turn in setup.turns.unfinished(conversation):
        if turn.has_acted:  # An agent that only has to tell of an approved call.
            operations.cancel(setup, conversation.key, turn.id)
    has_failed = (t for t in setup.turns.all_in(conversation) if t.status == "failed")
    failed.requeue(setup.turns, [turn for turn in has_failed if kind_of(turn).is_message])
    recovery.proceed_all(setup, [conversation])
    return True


def hand_back(setup: Setup, key: str) -> bool:
    conversation = setup.scope.conversation(identifier(key, "conversation"))

    def decide(snapshot: Snapshot) -> tuple[bool, Change | None]:
        chat = setup.storage.chats.get(conversation.id)
        if not (snapshot.head.staff_ref or (chat and chat.staff_since)):
            return False, None
        writes = transitions.hand_back(change(snapshot))
        return True, writes._replace(other_writes=[chats.leaving_inbox(conversation)])

    return setup.turns.transact(conversation, decide)
