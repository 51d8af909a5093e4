"""Stores what a graph changes in its history, for later turns."""

from collections import Counter
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage

from chat_state.contrib.agents import Run
from chat_state.contrib.langgraph.dialect import dump


class HistoryChanges:
    """Compares a graph's messages with those that a later turn would be told."""

    def __init__(self, run: Run, history: list[BaseMessage]) -> None:
        self._run, self._gists = run, {message.id: _gist(message) for message in history}
        self.history_ids = {*self._gists}

    def is_told(self, message: BaseMessage) -> bool:
        return message.id in self._gists

    def add(self, message: BaseMessage) -> None:
        """Add a message that the run writes into the transcript."""
        self._gists[message.id] = _gist(message)

    def take_new_texts(self, messages: list[Any]) -> dict[str, str]:
        """Return the users' texts that the graph has changed, by id, and count them as told.

        A change to a file or a quote is passed over. Any other is left for ``note_end``.
        """
        ids, texts = self._run.notes.ids, dict[str, str]()
        for each in (m for m in messages if isinstance(m, HumanMessage)):
            id_, text, gist = str(each.id), each.content, _gist(each)
            if id_ in ids.attachments:
                self._gists[id_] = gist
            elif id_ in ids.texts and isinstance(text, str) and text.strip():
                if self._gists.get(id_, gist) != gist:
                    texts[id_] = text
                self._gists[id_] = gist
        return texts

    async def note_end(self, messages: list[BaseMessage]) -> None:
        """Have later turns get these messages as their history, if they would get any others.

        If the list ends as the transcript does, only its start is stored.
        """
        notes, gists, told = self._run.notes, [*map(_gist, messages)], [*self._gists.values()]
        if Counter(gists) == Counter(told):
            return None
        count_from = {id_: len(told) - at for at, id_ in enumerate(self._gists)}
        for at, message in enumerate(messages):
            count, id_ = len(messages) - at, str(message.id)
            may_start = id_ in notes.ids.starts and count_from.get(id_) == count
            if may_start and Counter(gists[at:]) == Counter(told[-count:]):
                start = messages[:at]
                sent_at = notes.ids.starts[id_].at
                while start and notes.ids.attachments.get(str(start[-1].id)) == sent_at:
                    start.pop()  # Later turns get the message's files with it.
                return await notes.compacted("end", [*map(dump, start)], before=id_)
        return await notes.compacted("end", [*map(dump, messages)])


def _gist(message: BaseMessage) -> tuple[str, str, str]:
    # For a field that a model lacks, ``getattr`` goes through pydantic's slow ``__getattr__``.
    content, calls = message.content, vars(message).get("tool_calls")
    return message.type, content if isinstance(content, str) else repr(content), repr(calls)
