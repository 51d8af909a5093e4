"""The ids that ``Dialect.with_id`` has given to the users' messages of one run's history."""

from dataclasses import dataclass, field
from typing import NamedTuple

from chat_state.stores.ids import digest


def files_id(message_id: str) -> str:
    """Return the id in a history of a message's files, both in its own turn and in later ones."""
    return digest(message_id, "files")


def quote_id(message_id: str) -> str:
    """Return the id in a history of the message that a message replies to."""
    return digest(message_id, "quote")


class Start(NamedTuple):
    """A user's message from which later turns can read the transcript, after a summary."""

    at: float
    is_named: bool
    """Whether the message has its speaker's name, as in a group."""


@dataclass
class MessageIds:
    """Tells a framework's module what each message with an id is."""

    texts: set[str] = field(default_factory=set)
    """The texts of entries, for ``Notes.rewritten_texts``."""
    rewritten: set[str] = field(default_factory=set)
    """Those of the texts that an earlier run has rewritten."""
    attachments: dict[str, float] = field(default_factory=dict)
    """Files and quotes, with the time of their message. Each turn makes them afresh."""
    own: set[str] = field(default_factory=set)
    """The texts, files and quotes that this turn answers."""
    starts: dict[str, Start] = field(default_factory=dict)
    """The texts that ``Notes.compacted`` accepts as ``before``."""
