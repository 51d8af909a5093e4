"""What people see of a run while it goes on: its words, and its tools at work."""

from typing import Any

from chat_state.contrib._agents.approvals import DENIED
from chat_state.contrib._agents.dialect import Asked, as_text, clip
from chat_state.runtime.events.fields import check_text
from chat_state.runtime.replies.content import Changed, Draft, ToolUse, check_length

# Of a call's arguments or its result, in characters.
_MAX_SHOWN = 10_000


class Writing:
    """The words that came with a call stay. Others are replaced by those of the next response."""

    def __init__(self, changed: Changed) -> None:
        self._changed = changed
        self._kept: dict[int, str] = {}
        self._last, self._length = list[str](), 0
        self._tools: dict[str, ToolUse] = {}

    def draft(self) -> Draft:
        paragraphs = [*self._kept.values(), "".join(self._last)]
        text = "\n\n".join(each for each in paragraphs if each.strip())
        return Draft(check_text(text), True, tuple(self._tools.values()))

    def begin(self) -> None:
        """A request is about to be sent."""
        self._last, self._length = [], len(self.draft().text) - len("".join(self._last))

    async def add(self, words: str) -> None:
        self._length += len(words)
        check_length(self._length)
        self._last.append(words)
        await self._changed()

    async def response(self, number: int, words: str, calls: dict[str, Asked]) -> None:
        """One that has calls, of which these are to be shown, by their ids."""
        self._last, self._kept = [], self._kept | {number: words}
        at = len(self.draft().text)
        new = {i: ToolUse(i, c.call.name, _shown(c.call.arguments), at) for i, c in calls.items()}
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
        self._last = [words]
        self._tools = {
            id_: tool._replace(state="waiting" if asks else "done")
            if tool.state == "running"
            else tool
            for id_, tool in self._tools.items()
        }
        return self.draft().text


def _shown(value: Any) -> Any:
    text = as_text(value)
    return value if len(text) <= _MAX_SHOWN else clip(text, _MAX_SHOWN)
