"""The records that go with a turn: merged messages, backups of timers, and follow-ups."""

from collections.abc import Sequence

from chat_state.runtime import events
from chat_state.runtime.engine import transitions
from chat_state.runtime.events.payload import Payload
from chat_state.stores.chat.turns import TurnStorage
from chat_state.stores.records import Change, Snapshot, Turn, TurnContents


def dependents_of(turns: TurnStorage, leaders: Sequence[Turn]) -> list[Turn]:
    """Load the dependents that still belong to these turns.

    Most turns have none, and then nothing is read.
    """
    ids = {id_: turn for turn in leaders for id_ in turn.dependent_ids}
    owners = {"", *(turn.id for turn in leaders)}
    found = turns.find([*ids]) if ids else []
    return [turn for turn in found if turn.position is None and turn.owner in owners]


def finish(turns: TurnStorage, snapshot: Snapshot, *ended: Turn) -> Change:
    """The change that removes these turns, and settles their dependents."""
    return transitions.finish(snapshot, ended, dependents_of(turns, ended))


def merged_into(turns: TurnStorage, turn: Turn) -> dict[str, TurnContents]:
    """The contents of the turn's earlier messages, by id, oldest first."""
    return {id_: contents for id_ in turn.merged.split() if (contents := turns.contents(id_))}


def payloads_in(merged: dict[str, TurnContents], turn: Turn) -> list[Payload]:
    key = turn.conversation.key
    return [events.for_listing(contents.payload, id_, key) for id_, contents in merged.items()]


def payload_of(turns: TurnStorage, turn: Turn) -> Payload | None:
    """A stored turn's whole payload, for a list or a signal."""
    if (contents := turns.contents(turn.id)) is None:
        return None
    payload = events.for_listing(contents.payload, turn.id, turn.conversation.key)
    return payload.with_earlier(payloads_in(merged_into(turns, turn), turn))
