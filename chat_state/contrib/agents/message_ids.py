"""The ids that ``Dialect.with_id`` has given to the users' messages of one run's history."""

from dataclasses import dataclass, field
from typing import NamedTuple

from chat_state.stores.ids import digest


def files_id(turn_id: str | None) -> str:
    """Return the id of the message with a turn's files, both in that turn and in later ones."""
    return digest(turn_id or "", "files")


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
    attachments: set[str] = field(default_factory=set)
    """Files and quotes. They are made afresh in each turn, so no change to one is kept."""
    starts: dict[str, Start] = field(default_factory=dict)
    """The texts that ``Notes.compacted`` accepts as ``before``."""
