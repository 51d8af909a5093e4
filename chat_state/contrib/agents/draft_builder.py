"""What people see of a run while it goes on: its words, and its tools at work."""

from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from chat_state import Card, Reasoning, Source, ToolCall
from chat_state.contrib.agents.dialect import RequestedCall, Result, as_text
from chat_state.exceptions import InvalidValue
from chat_state.runtime.events.fields import check_text
from chat_state.runtime.parts import ReplyPart
from chat_state.runtime.replies.content import Draft, check_length
from chat_state.runtime.replies.part_list import PartList

Changed = Callable[[], Awaitable[None]]


class DraftBuilder:
    """Builds the draft of a streamed run from its responses, calls and results.

    A response with calls stays in the draft. Any other is replaced by the next response.
    """

    def __init__(self) -> None:
        self.changed: Changed | None = None
        """The callback for each change to the draft. It is set when the stream is read."""
        self.client_tools: Collection[str] = ()
        self._parts = PartList()
        self._calls: dict[str, ToolCall] = {}
        self._kept: dict[int, str] = {}
        self._last, self._length = list[str](), 0
        self._last_thoughts: set[str] = set()
        """The keys of the last response's reasoning."""
        self._thought_part: object = None
        self._sources: dict[int, list[tuple[str, str]]] = {}
        self._is_streaming = self._is_guarded = False
        self._output_tools: Collection[str] = ()

    def guard(self, output_tools: Collection[str] = ()) -> None:
        """Show only the final output from now on, since a guardrail must pass it first.

        No guardrail reads the reasoning, or the words that come with a call, so they are never
        shown. Nor are the calls of ``output_tools``, whose arguments are the unchecked output.
        """
        self._is_guarded, self._output_tools = True, output_tools

    def draft(self) -> Draft:
        """Return the text and the parts that have been written so far."""
        parts = self._parts.placed
        return Draft(self._text(), True, parts)

    def show(self, part: ReplyPart) -> str:
        """Add a part at the current end of the text, and return the part's key."""
        return self._parts.add(part, len(self._text()))

    def _text(self) -> str:
        paragraphs = [*self._kept.values(), "".join(self._last)]
        return check_text("\n\n".join(each for each in paragraphs if each.strip()))

    async def _tell(self) -> None:
        if self.changed:
            await self.changed()

    # A response

    def begin(self) -> None:
        """Start a streamed response, which replaces the last one unless that had calls."""
        self._forget_last()
        self._is_streaming, self._length = True, len(self._text())

    def _forget_last(self) -> None:
        for key in self._last_thoughts:
            self._parts.discard(key)
        self._last, self._last_thoughts = [], set()

    async def add(self, words: str) -> None:
        """Add words of the response that is being streamed. After ``guard`` they are not shown."""
        self._length += len(words)
        check_length(self._length)
        if not self._is_guarded:
            self._last.append(words)
        await self._tell()

    async def think(self, words: str, part: object) -> None:
        """Add reasoning. Another ``part`` of the response starts another paragraph."""
        self._add_thought(words, part)
        await self._tell()

    def _add_thought(self, words: str, part: object) -> None:
        if words and not self._is_guarded:
            gap = "\n\n" if self._last_thoughts and part != self._thought_part else ""
            self._last_thoughts.add(self.show(Reasoning(gap + words)))
            self._thought_part = part

    def note_response(self, number: int, reasoning: str, sources: list[tuple[str, str]]) -> None:
        """Note the reasoning and the sources of a response.

        Call this for each whole response. A replayed response has not been streamed, so its
        reasoning is added here.
        """
        if not self._is_streaming:
            self._forget_last()
        if not self._last_thoughts and number not in self._kept:
            self._add_thought(reasoning, None)
        self._is_streaming = False
        kept = () if self._is_guarded else self._kept
        self._sources = {n: each for n, each in self._sources.items() if n in kept}
        self._sources[number] = sources

    async def keep_response(self, number: int, words: str, calls: dict[str, RequestedCall]) -> None:
        """Keep a response that has calls in the draft. ``calls`` are those to show, by id."""
        self._kept = self._kept | {number: "" if self._is_guarded else words}
        self._last, self._last_thoughts = [], set()
        for id_, (name, arguments) in ((id_, asked.call) for id_, asked in calls.items()):
            if id_ not in self._calls and name not in self._output_tools:
                call = ToolCall(id_, name, arguments, is_in_browser=name in self.client_tools)
                self._calls[id_] = call
                if not call.is_in_browser:  # A browser runs its call as soon as it has it.
                    self.show(call)
        await self._tell()

    async def result(self, id_: str, result: Result) -> None:
        """Show a running call as done, failed or denied, as its result says."""
        if (call := self._calls.get(id_)) and call.state == "running":
            if result.is_denied:
                self._update(call, state="denied")
            elif result.has_failed:
                self._update(call, error=as_text(result.value))
            else:
                self._update(call, state="done", result=result.value)
            await self._tell()

    def _update(self, call: ToolCall, **changes: Any) -> None:
        self.show(replace(call, **changes))
        self._calls[call.id] = ToolCall(call.id, call.name, state="done")

    # The end

    def end(self, words: str, *, asks: bool, data: Any = None) -> str:
        """End the draft with ``words``, and return its whole text.

        If the reply ``asks`` for approval, the calls with no result wait. ``data`` is a structured
        output.
        """
        self._last = []
        for call in [each for each in self._calls.values() if each.state == "running"]:
            self._update(call, state="waiting" if asks else "done")
        self._last = [words]  # After the calls, by which a reader knows it for a question.
        for each in self._sources.values():
            self._show_sources(each)
        if data is not None:
            with suppress(InvalidValue):  # The text has it, however large it is.
                self.show(Card("output", data))
        return self._text()

    def _show_sources(self, sources: Iterable[tuple[str, str]]) -> None:
        for url, title in sources:
            with suppress(InvalidValue):  # An answer does not fail for an address of the model's.
                self.show(Source(url, title))
