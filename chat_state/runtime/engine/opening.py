"""What a turn writes before its handler runs: its conversation's owner, and its messages."""

from collections.abc import Mapping
from functools import partial

from chat_state.runtime.effects import Effects, summaries, withdrawals
from chat_state.runtime.effects.base import Context
from chat_state.runtime.effects.entries import Entries, message_step
from chat_state.runtime.effects.log import StepLog
from chat_state.runtime.events.payload import Payload
from chat_state.runtime.setup import Setup
from chat_state.stores.backend import Write
from chat_state.stores.chat import fences, owners, transcripts
from chat_state.stores.records import Fence, Turn


def write_in_attempt(
    effects: Effects, turn: Turn, payload: Payload, earlier: Mapping[str, Payload]
) -> None:
    """Write the conversation's owner and the turn's messages, as an attempt starts.

    ``earlier`` has the messages that were merged into the turn, by the ids of their turns.
    """
    if _names_owner(turn, payload):
        note = effects.context.setup.storage.owners.note
        effects.log.write(partial(note, turn.conversation, turn.user_ref), None)
    for turn_id, each in earlier.items():
        _remove_replaced(effects, each)
        effects.entries.append_merged_message(each, turn_id)
    _remove_replaced(effects, payload)
    effects.entries.append_message(payload)


def writes_for_claim(setup: Setup, turn: Turn, payload: Payload) -> list[Write]:
    """The writes of ``write_in_attempt``, for the commit that adds and claims a new turn.

    That saves a commit. The list is empty if a read is needed or there is no entry to write, and
    the attempt then makes the writes itself.
    """
    rules = setup.rules
    if turn.merged or payload.replaces or not rules.keeps_transcripts:
        return []
    context = Context(setup, turn.conversation, payload.speaker, log := StepLog())
    if not (entry := Entries(context, payload).message_entry(payload)):
        return []
    step = log.step(log.record(Entries.kind, message_step(turn.id)))
    entry = entry._replace(turn_id=turn.id, step_id=step.id)
    return [
        *transcripts.adding(entry, rules.retention, rules.max_per_user, turn.tenant),
        fences.add_step(Fence(turn.id, turn.owner, step)),
        *([owners.noting(turn.conversation, turn.user_ref)] if _names_owner(turn, payload) else ()),
    ]


def _remove_replaced(effects: Effects, payload: Payload) -> None:
    """Remove the entries that an edited message replaces, and what goes with them.

    The entries go last, since a rerun needs them to find the rest.
    """
    if not payload.replaces:
        return
    setup, conversation, _, log = effects.context
    replaced = effects.entries.find_replaced(payload.replaces)
    # After an interruption, this turn has the public id of the one that it continues.
    others = {*payload.replaces} - {log.public_id}
    log.read(partial(withdrawals.withdraw, setup, conversation, others, replaced))
    if replaced:
        since = min(entry.created_at for entry in replaced)
        log.read(partial(summaries.remove_since, setup.storage, conversation, since, log.turn_id))
        effects.entries.mark_replaced(payload.replaces, replaced)
        effects.entries.remove_replaced(replaced)
        log.read(partial(setup.storage.files.tidy, conversation))


def _names_owner(turn: Turn, payload: Payload) -> bool:
    return payload.is_private and bool(turn.user_ref)
