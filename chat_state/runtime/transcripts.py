"""A user's history in a channel, and the part of it that a thread sees."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from chat_state.exceptions import InvalidValue
from chat_state.process.offload import offload
from chat_state.runtime.events import Message, Speaker, check_text, identifier, label
from chat_state.runtime.setup import Setup
from chat_state.runtime.steps.entries import TurnEntries, first_entry_id
from chat_state.runtime.steps.log import StepLog, make_step
from chat_state.stores import StateStore
from chat_state.stores.arguments import check_count, optional_count
from chat_state.stores.codec import decode, encode
from chat_state.stores.records import (
    Append,
    Conversation,
    Entry,
    EntryQuery,
    Fence,
    Turn,
    TurnContents,
)

# Small enough that a page of the largest entries still fits in memory.
_PAGE = 200


@dataclass(frozen=True)
class TranscriptEntry:
    """One line of a user's history."""

    role: str
    text: str
    platform: str
    conversation: str
    user_id: str
    created_at: datetime
    actor: str | None = None
    """Whose turn appended it."""
    turn_id: str | None = None
    data: Any = None


Entries = list[TranscriptEntry]


def public(entry: Entry) -> TranscriptEntry:
    """A stored entry as users see it."""
    shown = object.__new__(TranscriptEntry)  # A frozen class's own __init__ takes thrice as long.
    fields = {
        "role": entry.role,
        "text": entry.text,
        "platform": entry.platform,
        "conversation": entry.conversation.key,
        "user_id": entry.user_id,
        "created_at": datetime.fromtimestamp(entry.created_at, UTC),
        "actor": entry.actor or None,
        "turn_id": entry.turn_id or None,
        "data": decode(entry.data) if entry.data else None,
    }
    object.__setattr__(shown, "__dict__", fields)
    return shown


def read(store: StateStore, query: EntryQuery, page_size: int = _PAGE) -> Iterator[Entry]:
    """The entries that a query finds, a page at a time."""
    past = None
    while True:
        page = store.storage.transcripts.page(query, past, page_size)
        yield from page
        if len(page) < page_size:
            return
        past = page[-1].position


def _oldest_first(newest_first: Iterable[Entry], limit: int | None) -> Entries:
    return [*map(public, islice(newest_first, limit))][::-1]


def _entry(
    setup: Setup, conversation: Conversation, speaker: Speaker, text: str, role: str, data: Any
) -> Entry:
    user_id, actor, platform = speaker.user_id or "", speaker.actor or "", speaker.platform
    encode(text := check_text(text))
    packed = "" if data is None else encode(data)
    role, platform = label(role, "role"), label(platform, "platform")
    user_ref = setup.scope.user_ref(user_id)
    return Entry(conversation, user_id, user_ref, role, platform, text, actor=actor, data=packed)


def _entry_of(
    setup: Setup, conversation: Conversation, speaker: Speaker, text: str, role: str, data: Any
) -> Entry | None:
    if speaker.user_id is None or not setup.rules.keeps_transcripts:
        return None
    speaker = speaker if speaker.platform else speaker._replace(platform="web")
    return _entry(setup, conversation, speaker, text, role, data)


def with_the_claim(
    setup: Setup, turn: Turn, user_id: str | None, message: Message
) -> Append | None:
    """What ``record_incoming`` would append first, for a store that does so with the claim."""
    speaker, step_id = Speaker(user_id, message.actor, message.platform), first_entry_id(turn.id)
    entry = message.text.strip() and _entry_of(
        setup, turn.conversation, speaker, message.text, "user", None
    )
    if not entry:
        return None
    entry, rules = entry._replace(turn_id=turn.id, step_id=step_id), setup.rules
    return Append(entry, make_step(step_id, "entry", ()), rules.retention, rules.max_per_user)


def _add(setup: Setup, fence: Fence | None, entry: Entry) -> None:
    rules = setup.rules
    setup.store.storage.transcripts.append(fence, entry, rules.retention, rules.max_per_user)


def _names(names: Iterable[str] | None) -> set[str] | None:
    return None if names is None else {names} if isinstance(names, str) else set(names)


class Transcripts:
    """``channel.transcripts``."""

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
        if not self._rules.keeps_transcripts:
            raise ImproperlyConfigured(
                f"Channel {self._setup.name!r} keeps no transcripts. "
                "Give it StoreConfig(transcripts=TranscriptsConfig())."
            )
        where = self._setup.scope.conversation(identifier(conversation, "conversation"))
        speaker = Speaker(identifier(user_id, "user_id"), None, platform)
        _add(self._setup, None, _entry(self._setup, where, speaker, text, role, data))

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
        size = min(limit, _PAGE) if limit and on is None and by is None else _PAGE
        matching = (
            entry
            for entry in read(self._setup.store, query, size)
            if (on is None or entry.platform in on) and (by is None or entry.role in by)
        )
        return _oldest_first(matching, limit)

    def delete(self, user_id: str) -> int:
        """Delete a user's whole history, and count its entries."""
        user_ref = self._setup.scope.user_ref(identifier(user_id, "user_id"))
        return self._setup.store.storage.transcripts.delete(user_ref)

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
        await offload(
            self._setup.store,
            self.append,
            user_id,
            text,
            role=role,
            conversation=conversation,
            platform=platform,
            data=data,
        )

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
        return await offload(
            self._setup.store,
            self.list,
            user_id,
            limit=limit,
            conversation=conversation,
            platforms=platforms,
            roles=roles,
        )

    async def adelete(self, user_id: str) -> int:
        """The async twin of ``delete``."""
        return await offload(self._setup.store, self.delete, user_id)


class ThreadTranscript:
    """``thread.transcript``. With no transcripts it keeps nothing, nor does it with no user."""

    def __init__(
        self, setup: Setup, log: StepLog, conversation: Conversation, speaker: Speaker
    ) -> None:
        self._setup, self._conversation, self._speaker = setup, conversation, speaker
        self._query = EntryQuery(
            setup.scope, speaker.user_id, max_age=setup.rules.retention, turn_id=log.turn_id
        )
        self._log, self._add = log, partial(_add, setup)
        self._own = TurnEntries(log, setup.store.storage.transcripts, self._query)
        self._run_ended_with: str | None = None

    def append(self, text: str, role: str = "assistant", *, data: Any = None) -> None:
        """Add an entry to this user's history. A rerun's replaces the earlier attempt's."""
        if entry := self._entry(text, role, data):
            self._own.append(entry, self._add)
        self._run_ended_with = None if data is None else text

    def _append_posted(self, asked: object, text: str) -> None:
        """An agent's run has appended its answer already, with its tool calls as ``data``."""
        if asked != self._run_ended_with:
            self.append(text)
        self._run_ended_with = None

    def _append_merged(self, text: str, turn_id: str, its_steps: Collection[str]) -> None:
        if entry := self._entry(text, "user", None):
            self._own.append_merged(entry, self._add, turn_id, its_steps)

    def _entry(self, text: str, role: str, data: Any) -> Entry | None:
        return _entry_of(self._setup, self._conversation, self._speaker, text, role, data)

    def last(
        self, n: int, across_conversations: bool = False, *, everyone: bool = False
    ) -> Entries:
        """This user's newest ``n`` entries, or ``everyone``'s in this conversation, oldest first.

        A turn sees what was there when it first started, and what this attempt has appended.
        """
        limit = check_count(n, "n", least=0)
        if everyone and across_conversations:
            raise InvalidValue("everyone=True reads one conversation, never across them.")
        if not (self._setup.rules.keeps_transcripts and (everyone or self._speaker.user_id)):
            return []
        query = self._query._replace(
            user_id=None if everyone else self._speaker.user_id,
            conversation=None if across_conversations else self._conversation,
        )
        return self._log.read(partial(self._last, query, limit))

    def _last(self, query: EntryQuery, limit: int) -> Entries:
        hidden = self._own.abandoned
        found = read(self._setup.store, query, min(limit + len(hidden), _PAGE))
        shown = (entry for entry in found if entry.step_id not in hidden) if hidden else found
        return _oldest_first(shown, limit)

    async def aappend(self, text: str, role: str = "assistant", *, data: Any = None) -> None:
        """The async twin of ``append``."""
        await offload(self._setup.store, self.append, text, role, data=data)

    async def alast(
        self, n: int, across_conversations: bool = False, *, everyone: bool = False
    ) -> Entries:
        """The async twin of ``last``."""
        return await offload(
            self._setup.store, self.last, n, across_conversations, everyone=everyone
        )


def record_incoming(
    transcript: ThreadTranscript,
    message: Message,
    merged: Mapping[str, TurnContents],
    *,
    is_done: bool,
) -> None:
    """Append those of a turn's messages that have text.

    ``merged`` has the stored turns of those in ``message.earlier``. ``is_done``: the claim did it.
    """
    for (turn_id, contents), earlier in zip(merged.items(), message.earlier, strict=False):
        if earlier.text.strip():
            transcript._append_merged(earlier.text, turn_id, contents.steps)
    if is_done:
        transcript._own.skip_first()
    elif message.text.strip():
        transcript.append(message.text, role="user")
