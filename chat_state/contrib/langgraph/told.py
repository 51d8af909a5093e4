"""Stores what a graph changes in its history, for later turns."""

from collections import Counter
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage, ToolMessage

from chat_state.contrib.agents import Run
from chat_state.contrib.langgraph.dialect import Messages, dump

_DIALECT = Messages()


class Told:
    """The messages that a later turn would be told, which are compared with the graph's own."""

    def __init__(self, run: Run, history: list[BaseMessage]) -> None:
        self._run, self._gists = run, {message.id: _gist(message) for message in history}
        self.history_ids, self._prompt_id = {*self._gists}, history[-1].id

    def __contains__(self, id_: str | None) -> bool:
        return id_ in self._gists

    def add(self, message: BaseMessage) -> None:
        """Add a message that the run writes into the transcript."""
        self._gists[message.id] = _gist(message)

    async def note_new_texts(self, messages: list[Any]) -> None:
        """Keep each new text of a user's message or of the run's results, such as a redaction.

        Files, quotes and remarks are made afresh in each turn. Other changes wait for ``note_end``.
        """
        notes, words = self._run.notes, {}
        for each in (m for m in messages if isinstance(m, BaseMessage) and m.id):
            if self._gists.get(id_ := str(each.id), gist := _gist(each)) == gist:
                continue
            if isinstance(each, HumanMessage) and notes.has_words(id_):
                if isinstance(each.content, str) and each.content.strip():
                    words[id_], self._gists[id_] = each.content, gist
            elif isinstance(each, HumanMessage):
                if id_ in self.history_ids and id_ != self._prompt_id:
                    self._gists[id_] = gist
            elif isinstance(each, ToolMessage) and id_ not in self.history_ids:
                [result] = _DIALECT.split(dump(each))
                await notes.rewritten_result(result)
                self._gists[id_] = gist
        if words:
            await notes.rewritten_words(words)

    async def note_end(self, messages: list[BaseMessage]) -> None:
        """Have later turns get these messages as their history, if they would get any others.

        Only those before the first user's message from which on nothing differs are stored.
        """
        notes, gists, told = self._run.notes, [*map(_gist, messages)], [*self._gists.values()]
        if Counter(gists) == Counter(told):
            return None
        count_from = {id_: len(told) - at for at, id_ in enumerate(self._gists)}
        for at, message in enumerate(messages):
            count, id_ = len(messages) - at, str(message.id)
            may_start = notes.has_words(id_) and count_from.get(id_) == count
            if may_start and Counter(gists[at:]) == Counter(told[-count:]):
                return await notes.compacted("end", [*map(dump, messages[:at])], before=id_)
        return await notes.compacted("end", [*map(dump, messages)])


def _gist(message: BaseMessage) -> tuple[str, str, str]:
    content, calls = message.content, getattr(message, "tool_calls", ())
    return message.type, content if isinstance(content, str) else repr(content), repr(calls)
