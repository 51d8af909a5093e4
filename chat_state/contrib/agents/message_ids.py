"""The ids that ``Dialect.with_id`` has given to the users' messages of one run's history."""

from dataclasses import dataclass, field
from itertools import dropwhile
from typing import NamedTuple, Self

from chat_state.contrib.agents.pairing import HistoryItem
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
    """The users' texts, for ``Notes.rewritten_texts``."""
    rewritten: set[str] = field(default_factory=set)
    """Those of the texts that an earlier run has rewritten."""
    attachments: dict[str, float] = field(default_factory=dict)
    """Files and quotes, with the time of their entry if it is known. Each turn reads them anew."""
    own: set[str] = field(default_factory=set)
    """The texts, files and quotes that this turn answers."""
    starts: dict[str, Start] = field(default_factory=dict)
    """The texts that ``Notes.compacted`` accepts as ``before``."""
    is_group: bool = False
    """Whether the history's last messages have their speakers' names."""

    @classmethod
    def of(cls, pieces: list[HistoryItem], turn_id: str | None, first_turn: str) -> Self:
        """Sort the ids of a history that ``turn_id`` has read, for a run begun in ``first_turn``.

        Later turns read the transcript from one of ``starts`` on, and must find there what this run
        has. A text that came while the run waited for an approval is left out, as the run's
        earlier calls precede it there. So is one of a short history, which has no calls.
        """
        with_id = [piece for piece in pieces if piece.id]
        starts = [piece for piece in with_id if piece.text and piece.at and not piece.is_plain]
        if first_turn != turn_id:
            starts = [*dropwhile(lambda piece: piece.turn != first_turn, starts[::-1])]
        return cls(
            texts={piece.id for piece in with_id if piece.text},
            rewritten={piece.id for piece in with_id if piece.is_rewritten},
            attachments={piece.id: piece.at for piece in with_id if not piece.text},
            own={piece.id for piece in with_id if piece.turn == turn_id},
            starts={piece.id: Start(piece.at, piece.is_named) for piece in starts},
            is_group=any(piece.is_named for piece in pieces),
        )
