"""What people see of a run while it goes on: its words, and its tools at work."""

from collections.abc import Awaitable, Callable, Collection
from typing import Any

from chat_state.contrib._agents.approvals import DENIED
from chat_state.contrib._agents.dialect import Asked, as_text, clip
from chat_state.runtime.events.fields import check_text
from chat_state.runtime.replies.content import (
    MAX_LENGTH,
    Draft,
    Thought,
    ToolUse,
    check_length,
)

# Of a call's arguments or its result, in characters.
_MAX_SHOWN = 10_000

Changed = Callable[[], Awaitable[None]]


class Writing:
    """A response with calls stays in the draft. Any other is replaced by the next response."""

    def __init__(self, changed: Changed) -> None:
        self._changed = changed
        self._kept: dict[int, str] = {}
        self._last, self._length = list[str](), 0
        self._kept_thoughts: dict[int, list[Thought]] = {}
        self._last_thoughts: list[Thought] = []
        self._thought_part: object = None
        self._tools: dict[str, ToolUse] = {}
        self._is_streaming = self._is_guarded = False
        self._output_tools: Collection[str] = ()

    def guard(self, output_tools: Collection[str] = ()) -> None:
        """Show only the final output from now on, since a guardrail must pass it first.

        No guardrail reads the reasoning, or the words that come with a call, so they are never
        shown. Nor are the calls of ``output_tools``, whose arguments are the unchecked output.
        """
        self._is_guarded, self._output_tools = True, output_tools

    def draft(self) -> Draft:
        thoughts = (t._replace(text=check_text(t.text)) for t in self._thoughts())
        return Draft(self._text(), True, tuple(self._tools.values()), reasoning=tuple(thoughts))

    def _text(self) -> str:
        paragraphs = [*self._kept.values(), "".join(self._last)]
        return check_text("\n\n".join(each for each in paragraphs if each.strip()))

    def _thoughts(self) -> list[Thought]:
        groups = [*self._kept_thoughts.values(), self._last_thoughts]
        return [thought for group in groups for thought in group]

    def begin(self) -> None:
        """A request is about to be streamed."""
        self._last, self._last_thoughts, self._is_streaming = [], [], True
        self._length = len(self._text())

    async def add(self, words: str) -> None:
        self._length += len(words)
        check_length(self._length)
        if not self._is_guarded:
            self._last.append(words)
        await self._changed()

    async def think(self, words: str, part: object) -> None:
        """Add reasoning. Another ``part`` of the response starts another paragraph."""
        self._add_thought(words, part)
        await self._changed()

    def _add_thought(self, words: str, part: object) -> None:
        room = MAX_LENGTH - sum(len(thought.text) for thought in self._thoughts())
        if self._is_guarded or not words or room <= 0:
            return
        earlier, at = self._last_thoughts, len(self._text())
        if earlier and earlier[-1].at == at:
            gap = "" if part == self._thought_part else "\n\n"
            longer = earlier[-1]._replace(text=earlier[-1].text + (gap + words)[:room])
            self._last_thoughts = [*earlier[:-1], longer]
        else:
            after = next(reversed(self._tools), "")
            self._last_thoughts = [*earlier, Thought(words[:room], at, after)]
        self._thought_part = part

    def note_reasoning(self, reasoning: str) -> None:
        """Call this for each whole response. One that is replayed has not been streamed."""
        if not self._is_streaming:
            self._last, self._last_thoughts = [], []
        if not self._last_thoughts:
            self._add_thought(reasoning, None)
        self._is_streaming = False

    async def response(self, number: int, words: str, calls: dict[str, Asked]) -> None:
        """One that has calls, of which these are to be shown, by their ids."""
        self._last, self._kept = [], self._kept | {number: "" if self._is_guarded else words}
        thoughts, self._last_thoughts = self._last_thoughts, []
        self._kept_thoughts = self._kept_thoughts | {number: thoughts} | self._kept_thoughts
        at = len(self._text())
        new = {
            id_: ToolUse(id_, asked.call.name, _shown(asked.call.arguments), at)
            for id_, asked in calls.items()
            if asked.call.name not in self._output_tools
        }
        self._tools = self._tools | new | self._tools
        await self._changed()

    async def result(self, id_: str, value: Any) -> None:
        if (tool := self._tools.get(id_)) and tool.state == "running":
            done = tool._replace(state="done", output=_shown(value))
            self._tools = self._tools | {
                id_: tool._replace(state="denied") if value == DENIED else done
            }
            await self._changed()

    def end(self, words: str, *, asks: bool) -> str:
        """Gives the whole text. If it ``asks`` for approval, the calls with no result wait."""
        self._tools = {
            id_: tool._replace(state="waiting" if asks else "done")
            if tool.state == "running"
            else tool
            for id_, tool in self._tools.items()
        }
        self._last = [words]  # After the tools, by which a reader knows it for a question.
        return self._text()


def _shown(value: Any) -> Any:
    text = as_text(value)
    return value if len(text) <= _MAX_SHOWN else clip(text, _MAX_SHOWN)
