"""Writes the messages that a graph adds into the transcript, as they come."""

from functools import cached_property
from hashlib import sha256
from itertools import takewhile
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

from chat_state.contrib.agents import Call, Run, tool_key
from chat_state.contrib.langgraph.dialect import dump, starts_with
from chat_state.contrib.langgraph.history_changes import HistoryChanges
from chat_state.contrib.langgraph.shape import GraphInfo

# How LangGraph's errors begin, or go on, for a call that fits no tool.
_MISFITS = ("Error invoking tool", "is not a valid tool")


class Transcription:
    def __init__(self, run: Run, shape: GraphInfo, history: list[BaseMessage]) -> None:
        self._run, self._shape, self._history = run, shape, history
        self._changes = HistoryChanges(run, history)
        self._keys: dict[str, str] = {}
        """By the id of each call: its key, as the run's approvals know it."""
        self.open_calls: dict[str, Call] = {}
        """The calls that have no result yet, by their keys."""

    def key_of(self, call_id: str) -> str:
        return self._keys.get(call_id, tool_key(0, call_id))

    async def note(self, namespace: str, messages: Any, *, is_replay: bool = False) -> None:
        """Write a graph's new messages into the transcript, and its new texts for earlier ones.

        A last message with no call is held back: it may be the answer, or be refused.
        """
        if not (isinstance(messages, list) and messages):
            return
        is_shared = self._shape.shares_messages(namespace)
        has_history = starts_with(messages, self._history)
        self._run.steps.may_quote |= messages[: len(self._history)] != self._history
        for message in (each for each in messages if isinstance(each, BaseMessage)):
            is_held = message is messages[-1] and _is_answer(message)
            if not self._changes.is_told(message) and not is_held:
                self._see(message)
                if is_shared and (has_history or self._is_runs_own(message, messages)):
                    self._changes.add(message)
                    await self._write(message)
        # A replay's texts are stored already, and the history may have newer ones.
        if not namespace and (texts := self._changes.take_new_texts(messages)) and not is_replay:
            await self._run.notes.rewritten_texts(texts)

    def _is_runs_own(self, message: BaseMessage, rewritten: list[Any]) -> bool:
        """Whether the run has made a message of a rewritten history, which is no copy or summary.

        An answer is the run's if it follows the last prompt, or has a call that the history lacks.
        """
        if not isinstance(message, AIMessage):
            return isinstance(message, ToolMessage)
        since_prompt = takewhile(lambda each: not isinstance(each, HumanMessage), rewritten[::-1])
        has_new_call = any(call["id"] not in self._earlier_calls for call in message.tool_calls)
        return has_new_call or any(each is message for each in since_prompt)

    @cached_property
    def _earlier_calls(self) -> set[str]:
        return {call["id"] for each in self._history for call in getattr(each, "tool_calls", ())}

    def note_sync_subgraph(self, messages: Any) -> None:
        """Note the calls that a sync subgraph's new messages make or answer, and write nothing."""
        for message in messages if isinstance(messages, list) else ():
            if isinstance(message, BaseMessage) and not self._changes.is_told(message):
                self._see(message)

    async def note_result(self, message: ToolMessage) -> None:
        """Write a tool's result at once, to keep it if the calls beside it are cut short."""
        self._see(message)
        await self._write(message)

    async def end(self, messages: list[BaseMessage]) -> str:
        """Note the graph's last messages, and give the text of its answer."""
        await self.note("", messages)
        is_new = bool(messages) and messages[-1].id not in self._changes.history_ids
        has_answer = is_new and _is_answer(messages[-1])
        before = messages[:-1] if has_answer else messages
        await self._run.notes.release()
        await self._changes.note_end(before)
        if has_answer:
            await self._write(messages[-1])
        return str(messages[-1].text) if is_new else ""

    def _see(self, message: BaseMessage) -> None:
        for call in message.tool_calls if isinstance(message, AIMessage) else ():
            key = self._keys[str(call["id"])] = tool_key(_number(message), str(call["id"]))
            self.open_calls[key] = Call(call["name"], call["args"])
        if isinstance(message, ToolMessage):
            self.open_calls.pop(key := self.key_of(message.tool_call_id), None)
            is_misfit = message.status == "error" and any(m in message.text for m in _MISFITS)
            if not (is_misfit or self._run.approvals.refusal(key)):
                self._run.approvals.taken(key)

    async def _write(self, message: BaseMessage) -> None:
        notes = self._run.notes
        if isinstance(message, AIMessage):
            await notes.response(_number(message), [dump(message)])
        else:
            await notes.request(_number(message), [dump(message)], may_quote=True)


def _is_answer(message: BaseMessage) -> bool:
    return isinstance(message, AIMessage) and not (message.tool_calls or message.invalid_tool_calls)


def _number(message: BaseMessage) -> int:
    """Derive a message's number from its id, since parallel nodes end in any order."""
    return int(sha256(str(message.id).encode()).hexdigest()[:10], 16)
