"""The ids that ``Dialect.with_id`` has given to the users' messages of one run's history."""

from dataclasses import dataclass, field
from typing import NamedTuple

from chat_state.stores.ids import digest


def files_id(message_id: str) -> str:
    """Return the id in a history of a message's files, both in its own turn and in later ones."""
    return digest(message_id, "files")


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
    attachments: set[str] = field(default_factory=set)
    """Files and quotes. They are made afresh in each turn, so no change to one is kept."""
    starts: dict[str, Start] = field(default_factory=dict)
    """The texts that ``Notes.compacted`` accepts as ``before``."""
