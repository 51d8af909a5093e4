"""Writes a run's transcript entries as the run goes, since a stopped turn cannot write.

Each entry has a note in its ``data``, whose ``parts`` are the framework's messages or results, and
perhaps a ``mark``. Calls and results are separate entries, which ``history`` pairs.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from chat_state import Thread, TranscriptEntry
from chat_state.contrib.agents import quotes
from chat_state.contrib.agents.coverage import BEFORE, COMPACTED, IS_GROUP, Coverage
from chat_state.contrib.agents.dialect import Dialect, Result, as_text, clip
from chat_state.contrib.agents.draft_builder import DraftBuilder
from chat_state.contrib.agents.message_ids import MessageIds
from chat_state.contrib.agents.reply import Call, shown_id
from chat_state.contrib.agents.state import KeptState
from chat_state.process.waiting import run_on_loop
from chat_state.runtime.effects import summaries
from chat_state.runtime.effects.entries import (
    AGENT_NOTE,
    HAS_SUMMARY,
    ONLY_WORDS,
    STATE,
    has_summary,
    note_in,
)
from chat_state.runtime.transcripts import public
from chat_state.stores.ids import digest

Note = dict[str, Any]
ROLE = "tool"
"""The role of every entry that a run writes, except the one with its reply."""
PROMPT, LEFT_OUT, SHORT = "prompt", "left out", "short"
"""The marks: for ``prompt=``, for a turn whose words were refused, and for a reply to a short
history. ``COMPACTED`` is one too."""
REWRITTEN = "rewritten"
"""The key in a note for the texts that its run has put in the place of users' messages, by id."""
_CALL_LENGTH = 500


def note_of(entry: TranscriptEntry) -> Note:
    return note_in(entry.data)


def parts_of(note: Note) -> list[Any]:
    return [Result(**p["result"]) if "result" in p else p["message"] for p in note.get("parts", ())]


def results_in(note: Note) -> dict[str, Result]:
    """Return the result that a note has, if any, under a page's id for its call."""
    match note.get("key", "").split(" ", 2), parts_of(note):
        case ["result", number, call_id], [Result() as result]:
            return {shown_id(note["run"], number, call_id): result}
    return {}


class Notes:
    """Writes one run's requests, responses and results into the transcript, each once.

    ``written`` has the keys of the notes that the run made in its earlier turns.
    """

    def __init__(
        self,
        thread: Thread,
        dialect: Dialect,
        run_id: str,
        written: Iterable[str],
        size: int,
        coverage: Coverage,
    ) -> None:
        self._thread, self._dialect, self._size = thread, dialect, size
        self._run_id, self.written, self._coverage = run_id, set(written), coverage
        self._calls: dict[str, tuple[int, Call]] = {}
        """By call id: the number of the newest response with that call, and the call."""
        self._held: tuple[str, list[Any]] | None = None
        self._earlier = frozenset(self.written)
        self.draft_builder: DraftBuilder | None = None
        """The draft of a streamed run. It gets all that the run's earlier turns have not shown."""

    async def response(self, number: int, messages: list[Any]) -> None:
        """Write a model's response, and add it to the draft of a streamed run.

        A response with no call is held back, as it may be the reply, or a guardrail may refuse it.
        """
        await self.release()
        calls = [each for message in messages for each in self._dialect.calls_in(message)]
        self._calls |= {each.id: (number, each.call) for each in calls}
        self._held = f"response {number}", messages
        if calls:
            await self.release()
        is_new = f"response {number}" not in self._earlier
        if self.draft_builder:
            new = messages if is_new else []
            thoughts = (each for message in new for each in self._dialect.thoughts_in(message))
            sources = [each for message in new for each in self._dialect.sources_in(message)]
            self.draft_builder.note_response(number, "\n\n".join(filter(None, thoughts)), sources)
        if calls and self.draft_builder:
            words = "".join(map(self._dialect.words_in, messages)) if is_new else ""
            unseen = (each for each in calls if f"result {number} {each.id}" not in self._earlier)
            by_id = {shown_id(self._run_id, number, each.id): each for each in unseen}
            await self.draft_builder.keep_response(number, words, by_id)

    async def request(self, number: int, messages: list[Any], *, may_quote: bool = False) -> None:
        """Write what the framework sends to the model in answer to response ``number``.

        With ``may_quote``, all but the results goes when an earlier message is edited or deleted.
        """
        await self.release()
        parts = self._dialect.parts(messages)
        for result in parts:
            if isinstance(result, Result):
                await self.result(result)
        if rest := [part for part in parts if not isinstance(part, Result)]:
            note: Note = {HAS_SUMMARY: True} if may_quote else {}
            await self.write(f"request {number}", rest, **note)

    async def result(self, result: Result) -> None:
        """Write a call's result, unless the call has one already.

        The result is clipped to ``size``, since no history could hold more of it.
        """
        if result.id in self._calls:
            number, call = self._calls[result.id]
            kept = result
            if len(text := as_text(result.value)) > self._size:
                outcome = {"outcome": "failed"} if result.has_failed else {}
                kept = Result(result.id, clip(text, self._size), outcome)
            if (key := f"result {number} {result.id}") not in self.written:
                await self._write_result(key, kept, number, call)
            if self.draft_builder:
                await self.draft_builder.result(shown_id(self._run_id, number, result.id), result)

    async def _write_result(self, key: str, result: Result, number: int, call: Call) -> None:
        """Write a result that quotes its call, in case the transcript's cap removes the call.

        If the call's entry is gone, only the tool's name is quoted: deleted arguments stay deleted.
        """
        effects, wanted = self._thread.effects, (self._run_id, f"response {number}")

        def id_of_response() -> str:
            everyone = not self._thread.user_id
            found = effects.entries.newest_first(4, across_conversations=False, everyone=everyone)
            notes = ((entry.id, note_of(public(entry))) for entry in found)
            return next((id_ for id_, n in notes if (n.get("run"), n.get("key")) == wanted), "")

        needs, quoted = (
            await run_on_loop(effects.log.read, id_of_response),
            clip(str(call), _CALL_LENGTH),
        )
        if not (needs and await self.write(key, [result], needs=needs, call=quoted)):
            self.written.discard(key)
            await self.write(key, [result], call=call.name)

    # What a framework changes in its history

    @property
    def ids(self) -> MessageIds:
        """What the ids of the history's messages name."""
        return self._coverage.ids

    async def rewritten_texts(self, texts: dict[str, str]) -> None:
        """Have later turns get these texts in the place of the users' messages with these ids."""
        note: Note = {REWRITTEN: texts, HAS_SUMMARY: True}
        await self.write(f"rewritten {digest(as_text(texts))}", **note)

    async def compacted(self, key: str, messages: list[Any], before: str = "") -> None:
        """Write messages that stand for the conversation so far, in later turns.

        With ``before``, they stand only for what precedes the user's message with that id.
        """
        parts = self._dialect.parts(quotes.removed_from(messages))
        note: Note = {IS_GROUP: self.ids.is_group}
        if before:
            start = self.ids.starts[before]
            note = {BEFORE: start.at, IS_GROUP: start.is_named}
        if parts or before:
            await self.write(f"compacted {key}", parts, mark=COMPACTED, **note)

    # Writing

    async def release(self) -> None:
        """Write the response that was held back, if any."""
        if held := self._held:
            self._held = None
            await self.messages(*held)

    async def messages(self, key: str, messages: list[Any], **note: Any) -> None:
        if parts := self._dialect.parts(messages):
            has_calls = any(isinstance(p, Result) or self._dialect.calls_in(p) for p in parts)
            more: Note = {} if has_calls or note else {ONLY_WORDS: True}
            await self.write(key, parts, **note, **more)

    async def write(
        self, key: str, parts: Sequence[Any] = (), needs: str = "", **note: Any
    ) -> bool:
        """Write a note once for each key.

        Return False if the entry with the id ``needs`` is gone.
        """
        if key in self.written:
            return True
        self.written.add(key)

        def append() -> bool:
            entries, data = self._thread.effects.entries, self._data(parts, note | {"key": key})
            is_added = entries.append_lasting(f"{self._run_id} {key}", ROLE, data, needs=needs)
            if has_summary(data):
                self.remove_if_outdated()
            return is_added

        return await run_on_loop(append)

    async def reply(self, text: str, state: KeptState, **note: Any) -> None:
        """Write the entry that people read. It has the response that was held back, if any."""
        parts, made = self._dialect.parts(self._held[1] if self._held else []), []

        def data_with(more: Note) -> dict[str, Note]:
            made.append(self._data(parts, note | more))
            return made[-1]

        def append() -> None:
            state.append_answer(text, data_with)
            if any(map(has_summary, made)):
                self.remove_if_outdated()

        await run_on_loop(append)

    def remove_if_outdated(self, action_id: str = "") -> None:
        """Remove this turn's summaries if an edit or a deletion has made them outdated.

        Call this after storing an entry, or this approval, that may quote the conversation. It
        blocks.
        """
        setup, conversation, _, log = self._thread.effects.context
        remove = partial(summaries.remove_if_outdated, setup.storage, conversation)
        log.read(partial(remove, log.turn_id, action_id))

    def _data(self, parts: Sequence[Any], note: Note) -> dict[str, Note]:
        messages = (part for part in parts if not isinstance(part, Result))
        if note.get("mark") == COMPACTED or any(map(self._dialect.has_summary, messages)):
            note = note | {HAS_SUMMARY: True} | self._coverage.of_summary()
        elif any(note.get(STATE, {}).values()):
            note = note | {HAS_SUMMARY: True}
        stored = [
            {"result": {**part._asdict(), "fields": dict(part.fields)}}
            if isinstance(part, Result)
            else {"message": part}
            for part in parts
        ]
        return {
            AGENT_NOTE: {"run": self._run_id, "framework": self._dialect.name, "parts": stored}
            | note
        }
