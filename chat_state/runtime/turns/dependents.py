"""The turns that go with another: messages merged into it, and follow-ups that wait for it."""

from collections.abc import Iterable
from dataclasses import replace

from chat_state.runtime.events import Message
from chat_state.runtime.payloads import Payload
from chat_state.runtime.turns import transitions
from chat_state.stores.records import Change, Snapshot, Turn, TurnContents
from chat_state.stores.storage import TurnStorage


def dependents_of(turns: TurnStorage, leaders: Iterable[Turn]) -> list[Turn]:
    """Those that are still stored. For most turns there are none, and nothing is read."""
    ids = [id_ for turn in leaders for id_ in f"{turn.merged} {turn.follow_ups}".split()]
    return [turn for turn in turns.find(ids) if turn.position is None] if ids else []


def finish(turns: TurnStorage, snapshot: Snapshot, *ended: Turn) -> Change:
    """The change that removes these turns, and settles their dependents."""
    return transitions.finish(snapshot, ended, dependents_of(turns, ended))


def merged_into(turns: TurnStorage, turn: Turn) -> dict[str, TurnContents]:
    """The contents of the turn's earlier messages, by id, oldest first."""
    return {id_: contents for id_ in turn.merged.split() if (contents := turns.contents(id_))}


def with_earlier(payload: Payload, merged: dict[str, TurnContents]) -> Payload:
    """The payload, with those messages in its own message's ``earlier``."""
    if not merged or not isinstance(message := payload.cause, Message):
        return payload
    key = message.conversation
    causes = (Payload.for_listing(each.payload, id_, key).cause for id_, each in merged.items())
    earlier = (*(cause for cause in causes if isinstance(cause, Message)), *message.earlier)
    return payload._replace(cause=replace(message, earlier=earlier))


def payload_of(turns: TurnStorage, turn: Turn) -> Payload | None:
    """A stored turn's whole payload, for a list or a signal."""
    if (contents := turns.contents(turn.id)) is None:
        return None
    payload = Payload.for_listing(contents.payload, turn.id, turn.conversation.key)
    return with_earlier(payload, merged_into(turns, turn))
