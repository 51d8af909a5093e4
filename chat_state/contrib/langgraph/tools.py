"""Makes each call that a ``ToolNode`` runs a step, since a node may run several.

LangGraph has no hook for that, so this wraps one of its methods. Outside a run, the wrapper only
calls the method.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial, wraps
from hashlib import sha256
from typing import Any, NamedTuple

from langchain_core.messages import ToolMessage
from langgraph.prebuilt import ToolNode

from chat_state.contrib.agents import Record, Run
from chat_state.contrib.langgraph.callbacks import Callbacks
from chat_state.contrib.langgraph.checkpointer import Checkpointer
from chat_state.contrib.langgraph.serializer import pack, unpack
from chat_state.contrib.langgraph.transcription import Transcription


class Tools(NamedTuple):
    run: Run
    checkpointer: Checkpointer
    transcription: Transcription
    callbacks: Callbacks

    async def once(self, call: Any, task: str, work: Callable[[], Awaitable[Any]]) -> Any:
        """``task`` is the namespace of the node's task, which is the same in every attempt."""
        if refusal := self.run.approvals.refusal(self.transcription.key_of(call["id"])):
            return ToolMessage(refusal, name=call["name"], tool_call_id=call["id"], status="error")
        outcomes = []

        async def perform() -> Record:
            outcomes.append(await work())
            if self.callbacks.error_for_the_turn and getattr(outcomes[0], "status", "") == "error":
                raise self.callbacks.error_for_the_turn
            try:
                return pack(outcomes[0])
            except TypeError as error:
                return {"not_kept": str(error)}

        async def perform_and_note() -> Any:
            key = f"call {sha256(task.encode()).hexdigest()[:16]} {call['id']}"
            record, _ = await self.run.tool(key, perform)
            outcome = outcomes[0] if outcomes else unpack(record)
            if isinstance(outcome, ToolMessage):
                await self.transcription.note_result(outcome)
            return outcome

        await self.checkpointer.save()  # The task's id comes from its checkpoint's.
        return await self.run.steps.to_its_end(perform_and_note())


current: ContextVar[Tools | None] = ContextVar("chat_state_langgraph", default=None)
_theirs = ToolNode._arun_one


@wraps(_theirs)
async def _ours(node: ToolNode, call: Any, input_type: Any, tool_runtime: Any) -> Any:
    work, configurable = (
        partial(_theirs, node, call, input_type, tool_runtime),
        tool_runtime.config.get("configurable", {}),
    )
    tools = current.get()
    # A graph that a tool runs with a checkpointer of its own, or with none, is part of that tool.
    if tools is None or configurable.get("__pregel_checkpointer") is not tools.checkpointer:
        return await work()
    return await tools.once(call, configurable["checkpoint_ns"], work)


ToolNode._arun_one = _ours  # type: ignore[method-assign,assignment]
