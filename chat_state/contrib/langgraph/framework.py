"""Runs the graph from its last checkpoint, until it ends or waits for a person."""

from functools import partial
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables.config import merge_configs
from langgraph.pregel import Pregel
from langgraph.pregel._checkpoint import empty_checkpoint
from langgraph.types import Command

from chat_state.contrib.agents import Framework, Reply, Run
from chat_state.contrib.langgraph import interception, interrupts, middleware
from chat_state.contrib.langgraph.callbacks import Callbacks, StreamingCallbacks
from chat_state.contrib.langgraph.checkpointer import Checkpointer
from chat_state.contrib.langgraph.dialect import Messages, load
from chat_state.contrib.langgraph.quoting import may_quote
from chat_state.contrib.langgraph.shape import OUTPUT, Graph, GraphInfo
from chat_state.contrib.langgraph.state import dump_state, load_state
from chat_state.contrib.langgraph.transcription import Transcription
from chat_state.contrib.langgraph.variables import setting
from chat_state.exceptions import InvalidValue


class LangGraph(Messages, Framework[Graph]):
    async def answer(self, run: Run, agent: Graph, options: dict[str, Any]) -> Reply:
        _check(agent, options)
        if run.client.allowed:
            raise InvalidValue("A graph's tools are fixed, so it takes no client_tools.")
        run.default_question = interrupts.question_for
        if run.draft_builder and GraphInfo.of(agent).is_guarded:
            run.draft_builder.guard()
        with interception.outside_other_runs():
            return await run.answer(lambda sent: _Invocation(run, agent, sent, options).end())


def _check(graph: object, options: dict[str, Any]) -> None:
    if not (isinstance(graph, Pregel) and "messages" in graph.channels):
        raise InvalidValue("The agent must be a compiled graph whose state has messages.")
    breakpoints = graph.interrupt_before_nodes, graph.interrupt_after_nodes
    if any(breakpoints) or options.get("interrupt_before") or options.get("interrupt_after"):
        raise InvalidValue("A breakpoint has no question to ask. Call interrupt() in the node.")


class _Invocation:
    def __init__(self, run: Run, graph: Graph, messages: list[Any], options: dict[str, Any]):
        self._run, self._graph, self._shape = run, graph, GraphInfo.of(graph)
        self._history, self._options = self._without_blocked(load(messages)), dict(options)
        self._input = self._options.pop("input", None) or {}
        self._transcription = Transcription(run, self._shape, self._history)
        self._saver = Checkpointer(run, self._history, self._transcription)
        self._callbacks = (StreamingCallbacks if run.draft_builder else Callbacks)(
            run, self._shape, self._saver
        )
        self._interceptor = interception.Interceptor(
            run, self._saver, self._transcription, self._callbacks
        )
        self._config = merge_configs(
            {"configurable": {"thread_id": run.cache_key}},
            self._options.pop("config", None),
            {"configurable": {"__pregel_checkpointer": self._saver}},
            {"callbacks": [self._callbacks]},
        )

    async def end(self) -> Any:
        """Run the graph to its end. Return its structured response, or its last message's text."""
        await self._saver.load()
        records = self._saver.records
        if records:  # The history is read afresh, and the node that redacts it may have ended.
            self._history[:] = map(self._redacted, self._history)
        given = None if records else await self._begin()
        for record in records[:-1]:
            await self._answer(record.get("waiting", []))
        waiting = records[-1].get("waiting") if records else None
        while True:
            if waiting:
                # So that each attempt's approval is the same.
                await self._interceptor.recall(records[-1]["calls"])
                self._run.approvals.offer(self._shape.schemas())
                given = Command(resume=await self._answer(waiting))
            values = await self._invoke(given)
            if not (raised := values.get("__interrupt__")):
                break
            calls = await self._interceptor.calls_to_carry()
            waiting = interrupts.describe(raised, self._transcription, self._run)
            self._saver.with_next_record |= {"waiting": waiting, "calls": calls}
            await self._saver.save()
        text = await self._transcription.end(values["messages"])
        if self._shape.state_keys:
            if not records:  # No node has run.
                await self._saver.save()
            self._run.state.set(records[0]["state_at"], partial(self._applied_to, values))
        return text if values.get(OUTPUT) is None else values[OUTPUT]

    async def _begin(self) -> Any:
        # A sync request in an async node would swallow the error of its own check.
        await self._run.thread.acheck_budget()
        stored, at = await self._run.state.read() if self._shape.state_keys else ({}, 0)
        values = {k: v for k, v in load_state(stored).items() if k in self._shape.state_keys}
        first = {key: stored[key] for key in values}
        self._saver.with_next_record |= {"state": first, "state_at": at}
        self._run.steps.may_quote |= any(may_quote(*each, self._history) for each in values.items())
        if values:
            versions = {key: self._saver.get_next_version(None, None) for key in values}
            checkpoint = empty_checkpoint()
            checkpoint.update({"channel_values": values, "channel_versions": {**versions}})
            metadata: Any = {"source": "update", "step": -1, "parents": {}}
            where = {
                "thread_id": str(self._config["configurable"]["thread_id"]),
                "checkpoint_ns": "",
            }
            self._saver.put({"configurable": where}, checkpoint, metadata, {**versions})
        return {**self._input, "messages": [*self._history]}

    async def _answer(self, waiting: list[interrupts.Waiting]) -> dict[str, Any]:
        """Return the interrupts' answers by their ids, or end the run with a question."""
        if not interrupts.are_decided(self._run, waiting):
            for key in self._transcription.open_calls:  # These go on after the next click.
                self._run.approvals.taken(key)
        answers = await interrupts.resumes(self._run, waiting)
        self._interceptor.answers |= answers
        for key in interrupts.own_keys(waiting):
            self._run.approvals.taken(key)
            self._run.allows_stop_later = False  # What was approved may be in any later node.
        return answers

    async def _invoke(self, given: Any) -> Any:
        callbacks, outputs = self._callbacks, self._graph.stream_channels_list
        try:
            with setting(interception.current, self._interceptor):
                return await self._graph.ainvoke(
                    given, self._config, durability="sync", output_keys=outputs, **self._options
                )
        except Exception as error:
            # Another node's request may be under way, or may have ended since.
            self._run.is_requesting = any(error is each for each in callbacks.model_errors)
            raise
        finally:
            await callbacks.end_all()

    def _redacted(self, message: BaseMessage) -> BaseMessage:
        """Redact a user's message, unless an earlier run has."""
        if message.type != "human" or message.id in self._run.notes.ids.rewritten:
            return message
        return middleware.redacted(self._shape.redactors, message)

    def _without_blocked(self, history: list[BaseMessage]) -> list[BaseMessage]:
        """Put a remark in the place of each earlier message that would fail this turn.

        One that had no run of its own, as after an edit, has not been left out of the history.
        """
        ids, last = self._run.notes.ids, history[-1].id
        is_prompt = last not in ids.texts and last not in ids.attachments  # As from ``prompt=``.
        own = ids.own | {last} if is_prompt else ids.own
        return middleware.without_blocked(self._shape.redactors, history, own)

    def _applied_to(self, values: dict[str, Any], newest: dict[str, Any]) -> dict[str, Any]:
        """Return the state to keep: the run's ``values``, with what others have changed since."""
        keys, first = self._shape.state_keys, self._saver.records[0]["state"]
        changed = {k: kept for k, kept in newest.items() if k in keys and kept != first.get(k)}
        before = load_state({key: first[key] for key in changed if key in first})
        merged = {
            key: self._with_own_writes(key, value, before.get(key))
            for key, value in load_state(changed).items()
        }
        return dump_state({key: values[key] for key in keys if key in values} | merged)

    def _with_own_writes(self, key: str, value: Any, first: Any) -> Any:
        channel = self._graph.channels[key].from_checkpoint(value)  # type: ignore[union-attr]
        for written in self._saver.written_to(key, first):
            channel.update([written])
        return channel.get()
