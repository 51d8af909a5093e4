"""A user's history in a channel."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from chat_state.process.offload import offload
from chat_state.runtime.events import Speaker, check_text, identifier, label
from chat_state.runtime.setup import Setup
from chat_state.stores import StateStore
from chat_state.stores.arguments import optional_count
from chat_state.stores.codec import decode, encode
from chat_state.stores.records import (
    Conversation,
    Entry,
    EntryQuery,
    Fence,
)

# Small enough that a page of the largest entries still fits in memory.
PAGE = 200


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


def read(store: StateStore, query: EntryQuery, page_size: int = PAGE) -> Iterator[Entry]:
    """The entries that a query finds, a page at a time."""
    past = None
    while True:
        page = store.storage.transcripts.page(query, past, page_size)
        yield from page
        if len(page) < page_size:
            return
        past = page[-1].position


def oldest_first(newest_first: Iterable[Entry], limit: int | None) -> Entries:
    return [*map(public, islice(newest_first, limit))][::-1]


def make_entry(
    setup: Setup, conversation: Conversation, speaker: Speaker, text: str, role: str, data: Any
) -> Entry:
    user_id, actor, platform = speaker.user_id or "", speaker.actor or "", speaker.platform
    encode(text := check_text(text))
    packed = "" if data is None else encode(data)
    role, platform = label(role, "role"), label(platform, "platform")
    user_ref = setup.scope.user_ref(user_id)
    return Entry(conversation, user_id, user_ref, role, platform, text, actor=actor, data=packed)


def add(setup: Setup, fence: Fence | None, entry: Entry) -> None:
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
        add(self._setup, None, make_entry(self._setup, where, speaker, text, role, data))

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
        size = min(limit, PAGE) if limit and on is None and by is None else PAGE
        matching = (
            entry
            for entry in read(self._setup.store, query, size)
            if (on is None or entry.platform in on) and (by is None or entry.role in by)
        )
        return oldest_first(matching, limit)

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
