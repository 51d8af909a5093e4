"""A user's history in a channel, and the part of it that a thread sees."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice

from django.core.exceptions import ImproperlyConfigured

from chat_state.process.offload import offload
from chat_state.runtime.events import check_text, identifier, label
from chat_state.runtime.setup import Setup
from chat_state.runtime.steps import Steps
from chat_state.stores import StateStore
from chat_state.stores.arguments import check_count, optional_count
from chat_state.stores.codec import encode
from chat_state.stores.records import Entry, EntryQuery

# Small enough that a page of the largest entries still fits in memory.
_PAGE = 200


@dataclass(frozen=True, slots=True)
class TranscriptEntry:
    """One line of a user's history."""

    role: str
    text: str
    platform: str
    conversation: str
    user_id: str
    created_at: datetime


Entries = list[TranscriptEntry]


def read(store: StateStore, query: EntryQuery, page_size: int = _PAGE) -> Iterator[TranscriptEntry]:
    past = None
    while True:
        page = store.storage.transcripts.page(query, past, page_size)
        for entry in page:
            moment, key = datetime.fromtimestamp(entry.created_at, UTC), entry.conversation.key
            yield TranscriptEntry(
                entry.role, entry.text, entry.platform, key, entry.user_id, moment
            )
        if len(page) < page_size:
            return
        past = page[-1].position


def _names(names: Iterable[str] | None) -> set[str] | None:
    return None if names is None else {names} if isinstance(names, str) else set(names)


class Transcripts:
    """``channel.transcripts``."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._rules = setup, setup.rules

    def append(
        self, user_id: str, text: str, *, role: str, conversation: str, platform: str
    ) -> None:
        """Add an entry to a user's history."""
        if not self._rules.keeps_transcripts:
            raise ImproperlyConfigured(
                f"Channel {self._setup.name!r} keeps no transcripts. "
                "Give it StoreConfig(transcripts=TranscriptsConfig())."
            )
        self.write(Steps(), identifier(user_id, "user_id"), text, role, conversation, platform)

    def write(
        self, steps: Steps, user_id: str, text: str, role: str, conversation: str, platform: str
    ) -> None:
        """Add an entry as one of a turn's steps."""
        scope, rules = self._setup.scope, self._rules
        encode(text := check_text(text))
        place = scope.conversation(identifier(conversation, "conversation"))
        role, platform = label(role, "role"), label(platform, "platform")
        entry = Entry(place, user_id, scope.user_ref(user_id), role, platform, text)
        append = self._setup.store.storage.transcripts.append
        steps.in_order(
            "entry", None, lambda fence: append(fence, entry, rules.retention, rules.max_per_user)
        )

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
        place = None
        if conversation is not None:
            place = scope.conversation(identifier(conversation, "conversation"))
        query = EntryQuery(
            scope, identifier(user_id, "user_id"), place, self._rules.retention, True
        )
        on, by = _names(platforms), _names(roles)
        size = min(limit, _PAGE) if limit and on is None and by is None else _PAGE
        matching = (
            entry
            for entry in read(self._setup.store, query, size)
            if (on is None or entry.platform in on) and (by is None or entry.role in by)
        )
        return [*islice(matching, limit)][::-1]

    def delete(self, user_id: str) -> int:
        """Delete a user's whole history, and count its entries."""
        user_ref = self._setup.scope.user_ref(identifier(user_id, "user_id"))
        return self._setup.store.storage.transcripts.delete(user_ref)

    async def aappend(
        self, user_id: str, text: str, *, role: str, conversation: str, platform: str
    ) -> None:
        """The async twin of ``append``."""
        await offload(
            self.append, user_id, text, role=role, conversation=conversation, platform=platform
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
            self.list,
            user_id,
            limit=limit,
            conversation=conversation,
            platforms=platforms,
            roles=roles,
        )

    async def adelete(self, user_id: str) -> int:
        """The async twin of ``delete``."""
        return await offload(self.delete, user_id)


@dataclass(frozen=True)
class ThreadTranscript:
    """``thread.transcript``. With no user, or no transcripts, it stores and reads nothing."""

    _transcripts: Transcripts
    _steps: Steps
    _user_id: str | None
    _conversation: str
    _platform: str

    def append(self, text: str, role: str = "assistant") -> None:
        """Add an entry to this user's history, in this conversation."""
        if self._user_id is not None:
            self._transcripts.write(
                self._steps, self._user_id, text, role, self._conversation, self._platform
            )

    def last(self, n: int, across_conversations: bool = False) -> Entries:
        """This user's newest ``n`` entries, oldest first."""
        limit = check_count(n, "n", least=0)
        if self._user_id is None:
            return []
        conversation = None if across_conversations else self._conversation
        return self._transcripts.list(self._user_id, limit=limit, conversation=conversation)

    async def aappend(self, text: str, role: str = "assistant") -> None:
        """The async twin of ``append``."""
        await offload(self.append, text, role)

    async def alast(self, n: int, across_conversations: bool = False) -> Entries:
        """The async twin of ``last``."""
        return await offload(self.last, n, across_conversations)
