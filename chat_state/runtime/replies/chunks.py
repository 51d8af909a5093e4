"""Stores a streamed reply as chunks, for web pages to read.

Each chunk says how a reply's draft has changed. Chunks are fenced as steps are, and are deleted
with their turn. An attempt numbers its own chunks, and readers ask for them by number.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from os.path import commonprefix
from time import monotonic
from typing import Any, NamedTuple
from weakref import WeakSet

from chat_state.exceptions import ChatStateError, LeaseLost
from chat_state.process.threads import helper_pool
from chat_state.runtime.outlet import TranscriptOutlet
from chat_state.runtime.parts import Placed, Reasoning, ToolCall
from chat_state.runtime.replies.content import Draft, LiveReply
from chat_state.runtime.replies.context import ReplyContext
from chat_state.runtime.replies.streaming import Display
from chat_state.stores import damage
from chat_state.stores.chat.fences import StepRecorded
from chat_state.stores.codec import dump, load_json
from chat_state.stores.ids import digest
from chat_state.stores.records import Chunk, Turn

BATCH = 0.1
"""The seconds between two writes of a stream, in a process that has few."""
_LONGEST_BATCH = 0.5
# The writes a second that all streams of a process share, until each stream's writes are
# ``_LONGEST_BATCH`` apart.
_WRITES_A_SECOND = 100
STOPPING = " (stopping)"
"""Added to the owner of a lease that a Stop has taken. The stream may still write a last chunk."""


class StoredDraft(NamedTuple):
    """The drafts that the first ``number`` chunks of one attempt add up to."""

    turn_id: str
    attempt: int
    number: int = 0
    drafts: Mapping[str, Draft] = {}
    """By the name of each reply."""
    stopped: tuple[str, ...] = ()
    """The replies whose last chunk has been written, after a Stop."""

    def chunk_id(self, ahead: int = 0) -> str:
        return digest(self.turn_id, "chunk", str(self.attempt), str(self.number + ahead))

    def read_on(self, found: Mapping[str, str]) -> "StoredDraft":
        """Return these drafts advanced by the chunks in ``found`` that come next in sequence."""
        chunks = self
        while stored := found.get(chunks.chunk_id()):
            chunks = chunks._replace(number=chunks.number + 1)
            with damage.passing_over(f"A chunk of turn {self.turn_id}"):
                chunk = load_json(stored)
                draft = _changed(chunks.drafts.get(chunk["reply"], Draft()), chunk)
                chunks = chunks._replace(drafts={**chunks.drafts, chunk["reply"]: draft})
                if chunk.get("is_last"):
                    chunks = chunks._replace(stopped=(*chunks.stopped, chunk["reply"]))
        return chunks


def calls_shown(turn: Turn, found: Mapping[str, str]) -> dict[str, Draft]:
    """Return the turn's streamed replies by name, with only the calls that any attempt has made.

    That is what stays of a failed turn. Its words may be what has failed it.
    """
    calls = defaultdict[str, dict[str, Placed]](dict)
    for attempt in range(1, turn.attempt + 1):
        for name, draft in StoredDraft(turn.id, attempt).read_on(found).drafts.items():
            for each in draft.parts:
                was_made = isinstance(each.part, ToolCall) and each.part.state != "waiting"
                if was_made and not each.hides_result_of(calls[name].get(each.key, each)):
                    calls[name][each.key] = each._replace(at=0)
    return {name: Draft(parts=tuple(by_key.values())) for name, by_key in calls.items()}


def _change(old: Draft, new: Draft) -> dict[str, Any]:
    kept, text = _difference(old.text, new.text)
    before = {each.key: each for each in old.parts}
    parts = [_part_change(before.get(p.key), p) for p in new.parts if before.get(p.key) != p]
    change = {"kept": kept, "text": text, "is_markdown": new.is_markdown, "parts": parts}
    gone = before.keys() - {each.key for each in new.parts}
    return change | ({"gone": sorted(gone)} if gone else {})


def _part_change(old: Placed | None, new: Placed) -> dict[str, Any]:
    """Return a changed part as a chunk stores it. For reasoning, that is only the new words."""
    if not (old and isinstance(old.part, Reasoning) and isinstance(new.part, Reasoning)):
        return new.fields()
    kept, added = _difference(old.part.text, new.part.text)
    return new._replace(part=Reasoning(added)).fields() | {"kept": kept}


def _changed(old: Draft, chunk: Mapping[str, Any]) -> Draft:
    parts = {each.key: each for each in old.parts if each.key not in chunk.get("gone", ())}
    for stored in chunk.get("parts", ()):
        new, before = Placed.read(stored), parts.get(stored["key"])
        if before and isinstance(before.part, Reasoning) and isinstance(new.part, Reasoning):
            new = new._replace(part=Reasoning(before.part.text[: stored["kept"]] + new.part.text))
        parts[new.key] = new
    text = old.text[: chunk["kept"]] + chunk["text"]
    return Draft(text, chunk["is_markdown"], tuple(parts.values()))


def _difference(old: str, new: str) -> tuple[int, str]:
    """How many characters of the old text stay, and what follows them."""
    kept = len(old if new.startswith(old) else commonprefix([old, new]))  # noqa: RUF071
    return kept, new[kept:]


_writers: WeakSet["ChunkWriter"] = WeakSet()


class ChunkWriter(Display):
    holds_up_stream = False

    def __init__(self, context: ReplyContext, outlet: TranscriptOutlet, name: str) -> None:
        self._outlet = outlet
        self._context, self._log, self._name = context, context.effects.log, name
        self._stored, self._has_written_last = Draft(), False
        self._live: LiveReply | None = None
        _writers.add(self)
        if (lease := self._log.lease) and lease.needs_renewal:
            # A sync stream that has fallen silent would not hear of the Stop.
            lease.stopped.add_done_callback(lambda _: helper_pool.start(self._write_last))

    def changed(self, live: LiveReply) -> None:
        self._live = live
        if lease := self._log.lease:
            self._outlet.draft_changed(lease.turn, self._name, live)

    def show(self, draft: Draft) -> None:
        if draft != self._stored._replace(is_markdown=draft.is_markdown):
            self._write(draft)
            pause = min(max(BATCH, len(_writers) / _WRITES_A_SECOND), _LONGEST_BATCH)
            self.quiet_until = monotonic() + pause

    def finish(self, whole: Draft) -> None:
        _writers.discard(self)

    def abandon(self, draft: Draft, error: BaseException) -> None:
        """Store the rest of the draft after an error or a Stop.

        Readers in this process have seen all of the draft, so a Stop must find all of it stored.
        """
        if (lease := self._log.lease) and lease.stopped.done():
            self._write_last()
            return
        with suppress(ChatStateError):
            self.show(draft)
        self._write_last() if lease and lease.stopped.done() else _writers.discard(self)

    def _write_last(self) -> None:
        if self in _writers and self._live:
            _writers.discard(self)
            with suppress(ChatStateError):
                self._write(self._live.draft(), is_last=True)

    def _write(self, draft: Draft, **marks: bool) -> None:
        context, lease = self._context, self._log.lease
        if lease is None:
            return
        with context.chunk_mutex:
            if self._has_written_last:
                return
            self._has_written_last = "is_last" in marks
            id_ = StoredDraft(lease.turn.id, lease.turn.attempt, context.chunk_count).chunk_id()
            chunk = Chunk(id_, dump({"reply": self._name} | _change(self._stored, draft) | marks))
            lost = None
            try:
                lease.write(context.setup.turns.add_step, chunk)
            except LeaseLost as error:
                lost, owner = error, lease.turn.owner + STOPPING
                with suppress(StepRecorded):
                    context.setup.turns.add_step(lease.fence._replace(owner=owner, step=chunk))
            self._stored, context.chunk_count = draft, context.chunk_count + 1
        if lost:
            raise lost


def shown(name: str, whole: Draft, **more: Any) -> dict[str, Any]:
    """Return the details of a reply, all but its text, for the data of its transcript entry."""
    return (
        {key: value for key, value in whole.fields().items() if key != "text"} | more | {"id": name}
    )


def put_in_transcript(context: ReplyContext, name: str, whole: Draft, asked: object) -> None:
    """Append the reply to the transcript, and change the conversation's head, which pages watch."""
    context.effects.entries.append_reply(whole.text, asked, shown(name, whole))
    turns, conversation = context.setup.turns, context.effects.context.conversation
    context.effects.log.read(lambda: turns.mark_changed(conversation))
