"""A user's history in a channel."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any

from chat_state.exceptions import InvalidValue
from chat_state.process.waiting import run_on_loop
from chat_state.runtime.effects import entries, summaries
from chat_state.runtime.effects.base import Context
from chat_state.runtime.effects.log import StepLog
from chat_state.runtime.events.fields import identifier, label
from chat_state.runtime.events.message import File, files_in
from chat_state.runtime.events.payload import Speaker
from chat_state.runtime.parts import Placed, ReplyPart, in_order, read_all
from chat_state.runtime.setup import Setup
from chat_state.stores.arguments import check_count, optional_count
from chat_state.stores.backend import PAGE
from chat_state.stores.codec import load_json, readable
from chat_state.stores.records import Entry, EntryQuery


@dataclass(frozen=True)
class TranscriptEntry:
    """One entry in a user's history."""

    role: str
    text: str
    platform: str
    conversation: str
    user_id: str
    created_at: datetime
    actor: str | None = None
    """The actor whose turn appended the entry."""
    turn_id: str | None = None
    data: Any = None
    id: str = ""
    score: int | None = None
    """The feedback on a reply, 1 or -1, with its ``comment``."""
    comment: str = ""
    is_cancelled: bool = False
    """Whether its turn was stopped or discarded."""

    @property
    def author(self) -> str | None:
        """The person who wrote this reply, if one did. The entry's role is then "operator"."""
        return entries.reply_view_in(self.data).get("author")

    @property
    def parts(self) -> list[str | File | ReplyPart]:
        """The entry's content in order: a message's files, pieces of text, and a reply's parts."""
        data = self.data if isinstance(self.data, dict) else {}
        placed = read_all(entries.reply_view_in(data))
        files = files_in(data) if self.role == "user" else ()
        pieces = (p.part if isinstance(p, Placed) else p[1] for p in in_order(self.text, placed))
        return [*files, *pieces]


Entries = list[TranscriptEntry]


def public(entry: Entry) -> TranscriptEntry:
    shown = object.__new__(TranscriptEntry)  # A frozen class's own __init__ takes thrice as long.
    fields = {
        "role": entry.role,
        "text": readable(entry.text),
        "platform": entry.platform,
        "conversation": entry.conversation.key,
        "user_id": entry.user_id,
        "created_at": datetime.fromtimestamp(entry.created_at, UTC),
        "actor": entry.actor or None,
        "turn_id": entry.first_turn_id or entry.turn_id or None,
        "data": load_json(entry.data) if entry.data else None,
        "id": entry.id,
        "score": entry.score,
        "comment": readable(entry.comment),
        "is_cancelled": entry.is_given_up,
    }
    object.__setattr__(shown, "__dict__", fields)
    return shown


def _oldest_first(newest_first: Iterable[Entry], limit: int | None) -> Entries:
    return [*map(public, islice(newest_first, limit))][::-1]


def _names(names: Iterable[str] | None) -> set[str] | None:
    return None if names is None else {names} if isinstance(names, str) else set(names)


class ThreadTranscript:
    """``thread.transcript``: the user's history, inside a turn.

    It keeps nothing if transcripts are off, or if the turn is that of a person with no user id.
    """

    def __init__(self, context: Context, own: entries.Entries) -> None:
        self._setup, self._log, self._own = context.setup, context.log, own

    def append(self, text: str, role: str = "assistant", *, data: Any = None) -> None:
        """Add an entry to this user's history. In a rerun it replaces the earlier attempt's."""
        self._own.append(text, role, data)

    def last(
        self, n: int, across_conversations: bool = False, *, everyone: bool = False
    ) -> Entries:
        """This user's newest ``n`` entries, or ``everyone``'s in this conversation, oldest first.

        A turn sees what was there when it first started, and what this attempt has appended.
        """
        limit = check_count(n, "n", least=0)
        if everyone and across_conversations:
            raise InvalidValue("everyone=True reads one conversation, never across them.")
        which = {"across_conversations": across_conversations, "everyone": everyone}
        return self._log.read(lambda: _oldest_first(self._own.newest_first(limit, **which), limit))

    async def aappend(self, text: str, role: str = "assistant", *, data: Any = None) -> None:
        """The async twin of ``append``."""
        await run_on_loop(self.append, text, role, data=data)

    async def alast(
        self, n: int, across_conversations: bool = False, *, everyone: bool = False
    ) -> Entries:
        """The async twin of ``last``."""
        return await run_on_loop(self.last, n, across_conversations, everyone=everyone)


class Transcripts:
    """``channel.transcripts``: users' histories, outside a turn."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._rules = setup, setup.rules

    def append(
        self,
        user_id: str,
        text: str,
        *,
        role: str,
        conversation: str,
        platform: str,
        data: Any = None,
    ) -> None:
        """Add an entry to a user's history."""
        self._setup.check_keeps_transcripts()
        where = self._setup.scope.conversation(identifier(conversation, "conversation"))
        speaker = Speaker(identifier(user_id, "user_id"), None, label(platform, "platform"))
        entries.Entries(Context(self._setup, where, speaker, StepLog())).append(text, role, data)

    def list(
        self,
        user_id: str,
        *,
        limit: int | None = None,
        conversation: str | None = None,
        platforms: Iterable[str] | None = None,
        roles: Iterable[str] | None = None,
    ) -> Entries:
        """The newest ``limit`` entries that pass the filters, oldest first."""
        limit, scope = optional_count(limit, "limit", least=0), self._setup.scope
        where = None
        if conversation is not None:
            where = scope.conversation(identifier(conversation, "conversation"))
        query = EntryQuery(scope, identifier(user_id, "user_id"), where, self._rules.retention)
        on, by = _names(platforms), _names(roles)
        size = limit if limit and on is None and by is None else PAGE
        matching = (
            entry
            for entry in self._setup.storage.transcripts.find(query, size)
            if (on is None or entry.platform in on) and (by is None or entry.role in by)
        )
        return _oldest_first(matching, limit)

    def delete(self, user_id: str) -> int:
        """Delete a user's whole history, and count its entries."""
        setup, user_id = self._setup, identifier(user_id, "user_id")
        return summaries.delete_history(setup.storage, setup.scope, user_id)

    async def aappend(
        self,
        user_id: str,
        text: str,
        *,
        role: str,
        conversation: str,
        platform: str,
        data: Any = None,
    ) -> None:
        """The async twin of ``append``."""
        append = partial(self.append, user_id, text, role=role, conversation=conversation)
        await run_on_loop(append, platform=platform, data=data)

    async def alist(
        self,
        user_id: str,
        *,
        limit: int | None = None,
        conversation: str | None = None,
        platforms: Iterable[str] | None = None,
        roles: Iterable[str] | None = None,
    ) -> Entries:
        """The async twin of ``list``."""
        read = partial(self.list, user_id, limit=limit, conversation=conversation)
        return await run_on_loop(read, platforms=platforms, roles=roles)

    async def adelete(self, user_id: str) -> int:
        """The async twin of ``delete``."""
        return await run_on_loop(self.delete, user_id)
