"""Moves a conversation of format 1 into today's indexes, when it is first met."""

from chat_state.stores.defaults.fence import read_turn
from chat_state.stores.defaults.index import Index
from chat_state.stores.defaults.journal import Transaction
from chat_state.stores.defaults.ranking import Ranking
from chat_state.stores.packing import pack
from chat_state.stores.records import Conversation, Head, Scope


def read_head(tx: Transaction, conversation: Conversation) -> Head:
    """The conversation's head. If that is of format 1, the conversation is moved first."""
    head = tx.record(Head, "head", conversation.id) or Head()
    # Every head since has a trail, and only a conversation with unfinished turns has indexes.
    if head.unfinished and not head.trail:
        unfinished = Index(tx, "unfinished", conversation.id)
        for turn_id in list(unfinished):
            unfinished.remove(turn_id)
            if turn := read_turn(tx, turn_id):
                Index(tx, turn.status, conversation.id).remove(turn.id)
                Ranking(tx, "queue", conversation.id).move(turn.id, None, turn.position)
                Ranking(tx, "due", conversation.id).move(turn.id, None, turn.due_at)
        head = head.next_version()
        Index(tx, "busy", conversation.scope).remove(conversation.key)
        Index(tx, "busy in", conversation.scope).add(conversation.key)
        Ranking(tx, "due in", conversation.scope).move(conversation.key, None, head.due_at)
        tx.put(("head", conversation.id), pack(head))
    return head


def move_channel(tx: Transaction, scope: Scope) -> None:
    """Move all of a channel's conversations that have unfinished turns."""
    for key in list(Index(tx, "busy", scope.id)):
        read_head(tx, scope.conversation(key))
