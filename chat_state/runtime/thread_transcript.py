"""The part of the transcripts that a thread sees and appends to."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from chat_state.exceptions import InvalidValue
from chat_state.process.offload import offload
from chat_state.runtime.events import Message, Speaker
from chat_state.runtime.setup import Setup
from chat_state.runtime.steps.entries import TurnEntries, first_entry_id
from chat_state.runtime.steps.log import StepLog, make_step
from chat_state.runtime.transcripts import PAGE, Entries, add, make_entry, oldest_first, read
from chat_state.stores.arguments import check_count
from chat_state.stores.records import (
    Append,
    Conversation,
    Entry,
    EntryQuery,
    Turn,
    TurnContents,
)


def _entry_of(
    setup: Setup, conversation: Conversation, speaker: Speaker, text: str, role: str, data: Any
) -> Entry | None:
    if speaker.user_id is None or not setup.rules.keeps_transcripts:
        return None
    speaker = speaker if speaker.platform else speaker._replace(platform="web")
    return make_entry(setup, conversation, speaker, text, role, data)


class ThreadTranscript:
    """``thread.transcript``. With no transcripts it keeps nothing, nor does it with no user."""

    def __init__(
        self, setup: Setup, log: StepLog, conversation: Conversation, speaker: Speaker
    ) -> None:
        self._setup, self._conversation, self._speaker = setup, conversation, speaker
        self._query = EntryQuery(
            setup.scope, speaker.user_id, max_age=setup.rules.retention, turn_id=log.turn_id
        )
        self._log, self._add = log, partial(add, setup)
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
        found = read(self._setup.store, query, min(limit + len(hidden), PAGE))
        shown = (entry for entry in found if entry.step_id not in hidden) if hidden else found
        return oldest_first(shown, limit)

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
