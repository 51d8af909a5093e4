"""Wraps functions of LangGraph, which has no hook around a node, or around any tool's call.

Outside a run, each wrapper only calls the function that it wraps.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from hashlib import sha256
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.prebuilt import ToolNode
from langgraph.pregel import _loop, _retry, _runner
from langsmith._runtime_overrides import get_runtime_overrides, set_runtime_overrides

from chat_state.contrib.agents import Record, Run, keep_from_inner_turns
from chat_state.contrib.langgraph import numbering
from chat_state.contrib.langgraph.callbacks import Callbacks
from chat_state.contrib.langgraph.checkpointer import Checkpointer
from chat_state.contrib.langgraph.transcription import Transcription
from chat_state.contrib.langgraph.variables import setting

_node: ContextVar[tuple[str, str]] = ContextVar("chat_state_node", default=("", ""))
"""The running node's key, which is the same in every attempt, and the id of its task."""


class Interceptor:
    """Makes one run's nodes and tool calls safe to replay. The wrappers below call it."""

    def __init__(
        self,
        run: Run,
        checkpointer: Checkpointer,
        transcription: Transcription,
        callbacks: Callbacks,
    ) -> None:
        self.run, self.checkpointer = run, checkpointer
        self.transcription, self.callbacks = transcription, callbacks
        self._calls: dict[str, str] = {}
        """By the key of each call that has been a step: the id of its node's task."""
        self._locks = defaultdict[tuple[str, str], asyncio.Lock](asyncio.Lock)
        """By a task's id and a call's key. A retry policy can start a call that still runs."""
        self.answers: dict[str, Any] = {}
        """What each interrupt is resumed with, by its id."""

    async def node(self, task: Any, work: Callable[[], Awaitable[Any]]) -> Any:
        """Run a node, and note what it does to the thread.

        A rerun skips a node that has ended, so those effects must stand.
        """
        # Not from the task's id: that changes if its checkpoint was not saved.
        where = (
            _node.get()[0],
            task.config["metadata"].get("langgraph_step"),
            task.name,
            _plain(task.path),
        )
        key = f"node {sha256(repr(where).encode()).hexdigest()[:16]}"
        is_tool_node = isinstance(getattr(task.proc, "steps", [task.proc])[0], ToolNode)
        numbered = numbering.in_node(task.config, self.answers, is_tool_node=is_tool_node)
        with setting(_node, (key, task.id)), self.run.steps.inside(key), numbered:
            result = await work()
        if self.callbacks.over_budget:
            raise self.callbacks.over_budget
        self.checkpointer.ended_nodes[task.id] = self.run.steps.summary_of(key)
        return result

    async def calls_to_carry(self) -> list[str]:
        """Return the keys of the calls whose nodes will run again, and forget the other calls.

        The checkpoints have the results of those others. This waits for the calls that still run
        beside one that has interrupted.
        """
        for (task_id, _), lock in [*self._locks.items()]:
            if task_id not in self.checkpointer.ended_nodes:
                async with lock:
                    pass
        for key, task_id in self._calls.items():
            if task_id in self.checkpointer.ended_nodes:
                self.run.steps.forget(key)
        return [key for key, id_ in self._calls.items() if id_ not in self.checkpointer.ended_nodes]

    def refusal(self, call: Any) -> ToolMessage | None:
        """Return the error message for a denied call, or None if the call may run.

        A denied call must not run, even if a deploy has removed what asked about it.
        """
        if refusal := self.run.approvals.refusal(self.transcription.key_of(call["id"])):
            return ToolMessage(refusal, name=call["name"], tool_call_id=call["id"], status="error")
        return None

    async def call(self, call: Any, work: Callable[[], Awaitable[Any]]) -> Any:
        """Run a tool call as a step of its own, since a node may run several."""
        outcomes = []

        async def perform() -> Record:
            outcomes.append(await work())
            if self.callbacks.error_for_the_turn and getattr(outcomes[0], "status", "") == "error":
                raise self.callbacks.error_for_the_turn
            return self.checkpointer.pack_outcome(outcomes[0])

        async def perform_and_note() -> Any:
            node, task_id = _node.get()
            async with self._locks[task_id, key := f"call {call['id']} of {node}"]:
                record, _ = await self.run.tool(key, perform)
                self._calls[key] = task_id
                outcome = outcomes[0] if outcomes else self.checkpointer.unpack_outcome(record)
                if isinstance(outcome, ToolMessage):
                    await self.transcription.note_result(outcome)
            return outcome

        return await self.run.steps.shielded(perform_and_note())

    async def recall(self, keys: list[str]) -> None:
        """Note the results of calls that had ended when their node was interrupted."""
        for key in keys:
            record = await self.run.steps.find(key)
            outcome = record and self.checkpointer.unpack_outcome(record)
            if isinstance(outcome, ToolMessage):
                await self.transcription.note_result(outcome)


def _plain(path: tuple[Any, ...]) -> list[Any]:
    """Return a task's path without the ids that the path of a ``@task`` has."""
    return [_plain(each) if isinstance(each, tuple) else each for each in path[:3]]


current: ContextVar[Interceptor | None] = ContextVar("chat_state_langgraph", default=None)
keep_from_inner_turns(current, var_child_runnable_config)
_run_call, _run_node = ToolNode._arun_one, vars(_runner)["arun_with_retry"]
_execute_call, _their_to_thread = (
    ToolNode._execute_tool_async,
    get_runtime_overrides().aio_to_thread,
)


@contextmanager
def outside_other_runs() -> Iterator[None]:
    """Keep a run that a node starts from inheriting that node's checkpointer and callbacks."""
    inherited = None if current.get() else var_child_runnable_config.get()
    with setting(var_child_runnable_config, inherited), setting(_node, ("", "")):
        yield


def _owner_of(config: Any) -> Interceptor | None:
    """Return the current run's interceptor, if the config is of that run's graph.

    The checkpointer shows that. A graph that a tool runs with its own is only part of that tool.
    """
    if (ours := current.get()) is None:
        return None
    checkpointer = config.get("configurable", {}).get("__pregel_checkpointer")
    return ours if checkpointer is ours.checkpointer else None


@wraps(_run_call)
async def _call(node: ToolNode, call: Any, input_type: Any, tool_runtime: Any) -> Any:
    work = partial(_run_call, node, call, input_type, tool_runtime)
    if not (ours := _owner_of(tool_runtime.config)):
        return await work()
    # A call that a sync ``wrap_tool_call`` wraps does not go through ``_execute``.
    is_sync = node._wrap_tool_call and not node._awrap_tool_call
    with numbering.in_call(call):  # Also a refused one, so that the others keep their numbers.
        return (is_sync and ours.refusal(call)) or await ours.call(call, work)


@wraps(_execute_call)
async def _execute(node: ToolNode, request: Any, input_type: Any, config: Any) -> Any:
    ours = _owner_of(config)
    refusal = ours and ours.refusal(request.tool_call)
    return refusal or await _execute_call(node, request, input_type, config)


@wraps(_run_node)
async def _task(task: Any, *args: Any, **kwargs: Any) -> Any:
    work = partial(_run_node, task, *args, **kwargs)
    ours = _owner_of(task.config)
    return await (ours.node(task, work) if ours else work())


@wraps(_run_sync_call := ToolNode._run_one)
def _sync_call(node: ToolNode, call: Any, input_type: Any, tool_runtime: Any) -> Any:
    """Run a call of a subgraph that a sync node or tool has invoked. It is no step."""
    work = partial(_run_sync_call, node, call, input_type, tool_runtime)
    if not _owner_of(tool_runtime.config):
        return work()
    with numbering.in_call(call):
        return work()


@wraps(_run_sync_node := vars(_runner)["run_with_retry"])
def _sync_task(task: Any, *args: Any, **kwargs: Any) -> Any:
    work = partial(_run_sync_node, task, *args, **kwargs)
    if not (ours := _owner_of(task.config)):
        return work()
    with numbering.in_node(task.config, ours.answers):
        return work()


@wraps(_reset_counter := _retry._reset_interrupt_counter)
def _before_retry(config: Any) -> Any:
    if not numbering.is_ours(config):
        return _reset_counter(config)
    numbering.start_node_again()
    return config


async def _to_thread(default: Any, context: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Replace LangSmith's ``aio_to_thread``: inside a run, call ``fn`` in this thread.

    LangSmith runs each middleware in a context that it has copied in a thread, even untraced. The
    handler's language, and its way to its connections, would not be visible there.
    """
    if current.get():
        return context.run(fn, *args, **kwargs)
    to_thread = partial(_their_to_thread, default) if _their_to_thread else default
    return await to_thread(context, fn, *args, **kwargs)


class _NothingToSave:
    """Under ``durability="sync"``, a subgraph with no checkpointer waits for a save anyway."""

    def result(self) -> None:
        pass

    def __await__(self) -> Iterator[None]:
        return iter(())


_loop.PregelLoop._put_checkpoint_fut = _NothingToSave()  # type: ignore[assignment]
set_runtime_overrides(aio_to_thread=_to_thread)
ToolNode._execute_tool_async = _execute  # type: ignore[method-assign,assignment]
ToolNode._arun_one = _call  # type: ignore[method-assign,assignment]
vars(_runner)["arun_with_retry"] = _task
ToolNode._run_one = _sync_call  # type: ignore[method-assign,assignment]
vars(_runner)["run_with_retry"] = _sync_task
_retry._reset_interrupt_counter = _before_retry
