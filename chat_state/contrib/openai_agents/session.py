"""A session of the SDK on the transcript."""

from typing import Any

from agents import SessionABC, SessionSettings
from agents.memory.session_settings import resolve_session_limit
from pydantic_core import to_jsonable_python

from chat_state import Thread, TranscriptEntry
from chat_state.contrib.agents import CLEAR, History, Window
from chat_state.contrib.openai_agents.dialect import POP, Items, paired


class Session(SessionABC):
    """An SDK session that keeps its items in the transcript.

    Use it in a ``Runner.run(agent, message.text, session=Session(thread))`` of your own.
    """

    def __init__(
        self,
        thread: Thread,
        *,
        history: int = 50,
        history_size: int = 200_000,
        session_settings: SessionSettings | None = None,
    ) -> None:
        self.session_id, self.session_settings = thread.conversation, session_settings
        self._thread, self._window = thread, Window(history, history_size)
        self._for_next_read: dict[str, Any] = {}

    async def get_items(self, limit: int | None = None) -> list[Any]:
        """The conversation so far, without the message that is about to be the run's input."""
        items = await self._read(without=await self._incoming())
        limit = resolve_session_limit(limit, self.session_settings)
        return items if limit is None else paired(items[max(0, len(items) - limit) :])

    async def add_items(self, items: list[Any]) -> None:
        """Append the items as one entry, without the turn's own message, which is there already."""
        incoming = await self._incoming()
        known = incoming and {"role": "user", "content": incoming.text}
        if new := to_jsonable_python([item for item in items if item != known]):
            said = (item["content"] for item in new if item.get("role") == "assistant")
            parts = (part for content in said if isinstance(content, list) for part in content)
            await self._append("".join(part.get("text", "") for part in parts), new)

    async def pop_item(self) -> Any:
        """Hide the newest item from later reads, and return it."""
        if items := await self._read():
            await self._append("", POP)
        return items[-1] if items else None

    async def clear_session(self) -> None:
        """Hide all items from later reads. ``erase_conversation`` deletes them."""
        await self._append("", CLEAR)

    async def _read(self, without: TranscriptEntry | None = None) -> list[Any]:
        history = History(self._thread, Items(), self._window, lambda e, _: e == without)
        items, self._for_next_read = await history.read(), history.data_for_next_read()
        return items

    async def _append(self, text: str, stored: Any) -> None:
        await self._thread.transcript.aappend(
            text, data={Items.name: stored, **self._for_next_read}
        )

    async def _incoming(self) -> TranscriptEntry | None:
        last = await self._thread.transcript.alast(1)
        own = (e for e in last if e.turn_id and e.turn_id == self._thread.turn_id)
        return next((entry for entry in own if entry.role == "user"), None)
