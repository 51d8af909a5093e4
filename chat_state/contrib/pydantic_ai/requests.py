"""The capability that makes each request to the model a step, and asks for approvals."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic_ai import (
    CallToolsNode,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRequestNode,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    RunUsage,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ThinkingPartDelta,
    ToolDenied,
)
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import CompactionPart
from pydantic_ai.models import CompletedStreamedResponse, Model, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel

from chat_state.contrib._agents.approvals import DENIED
from chat_state.contrib._agents.errors import CUT_SHORT, is_outage
from chat_state.contrib._agents.notes import COMPACTED
from chat_state.contrib._agents.reply import call_of
from chat_state.contrib._agents.run import Run
from chat_state.contrib._agents.steps import Record
from chat_state.contrib._agents.writing import Writing
from chat_state.contrib.pydantic_ai.dialect import dump, load
from chat_state.contrib.pydantic_ai.guardrails import has_output_guardrails
from chat_state.runtime.retry import calling
from chat_state.stores import codec
from chat_state.stores.ids import digest


@dataclass
class Requests(AbstractCapability[Any]):
    """It comes after the user's capabilities, which may decide an approval themselves."""

    run: Run
    history: list[Any]
    usage: RunUsage
    output_type: object
    """The run's own, if it was given one."""
    count: int = 0
    """Of the responses so far."""
    outages: dict[str, Exception] = field(default_factory=dict)
    """By the id of a call: one that its tool has raised, which no hook of the user's may hide."""
    _summaries: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.usage_before = copy(self.usage)
        """At the end of what earlier turns did."""
        self.usage_seen = copy(self.usage)
        """When the last step ended."""

    def key_of(self, call_id: str) -> str:
        return f"tool {self.count} {call_id}"

    def get_wrapper_model(self, model: Model) -> Model:
        return _Stepped(model, self)

    async def prepare_model_request(self, ctx: Any, request_context: Any) -> Any:
        if self.run.writing and has_output_guardrails(ctx, self.output_type):
            output_tools = request_context.model_request_parameters.output_tools
            self.run.writing.guard({tool.name for tool in output_tools})
        # A compaction asks this model, and not its wrapper.
        if not isinstance(request_context.model, _Compacting):
            request_context.model = _Compacting(request_context.model, self)
        return request_context

    async def once(self, key: str, request: Callable[[], Awaitable[ModelResponse]]) -> Any:
        if record := await self.run.steps.find_response(key):
            return _response(record)
        self.run.is_requesting = True
        response = await request()
        usage = [1, response.usage.input_tokens, response.usage.output_tokens]
        await self.run.steps.keep(key, {"result": dump([response]), "usage": usage})
        return response

    async def before_node_run(self, ctx: Any, *, node: Any) -> Any:
        if isinstance(node, ModelRequestNode) and self.count:
            await self.run.notes.request(self.count, dump([node.request]))
        elif isinstance(node, ModelRequestNode):
            self._summaries = _summaries_in(ctx.messages)
        elif isinstance(node, CallToolsNode):
            self.usage_seen = copy(self.usage)
            if f"model {self.count}" in self.run.steps.carried:
                self.usage_before = self.usage_seen
            await self._note_response(ctx.messages[:-1], node.model_response)
        return node

    async def _note_response(self, before: list[Any], response: ModelResponse) -> None:
        if (summaries := _summaries_in(before)) - self._summaries:
            await self.run.notes.messages(f"compacted {self.count}", dump(before), mark=COMPACTED)
        self._summaries = summaries | _summaries_in([response])
        await self.run.notes.response(self.count, dump([response]))

    async def on_tool_execute_error(
        self, ctx: Any, *, call: Any, tool_def: Any, args: Any, error: Exception
    ) -> Any:
        if is_outage(error):
            self.outages[call.tool_call_id] = error
        raise error

    async def handle_deferred_tool_calls(
        self, ctx: Any, *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        keys = {call.tool_call_id: self.key_of(call.tool_call_id) for call in requests.approvals}
        calls = {keys[c.tool_call_id]: call_of(c.tool_name, c.args) for c in requests.approvals}
        decisions = await self.run.decisions(calls)
        return requests.build_results(
            approvals={id_: decisions[key] or ToolDenied(DENIED) for id_, key in keys.items()}
        )


def _summaries_in(messages: list[Any]) -> set[str]:
    parts = (part for message in messages for part in message.parts)
    return {repr(part) for part in parts if isinstance(part, CompactionPart)}


class _Compacting(WrapperModel):
    def __init__(self, wrapped: Model, requests: Requests) -> None:
        super().__init__(wrapped)
        self._requests = requests

    async def compact_messages(self, request_context: Any, *, instructions: Any = None) -> Any:
        """After a click the history may be longer, and then needs another summary."""
        history = digest(codec.dump(self._requests.history))[:16]
        compact = partial(self.wrapped.compact_messages, request_context, instructions=instructions)
        with calling(self.wrapped.model_id):
            return await self._requests.once(
                f"compaction {self._requests.count} {history}", compact
            )


class _Stepped(WrapperModel):
    def __init__(self, wrapped: Model, requests: Requests) -> None:
        super().__init__(wrapped)
        self._requests, self._run = requests, requests.run

    async def request(
        self, messages: Any, model_settings: Any, model_request_parameters: Any
    ) -> Any:
        arguments = messages, self._with_no_retries(model_settings), model_request_parameters
        if (writing := self._run.writing) and model_request_parameters.allow_text_output:
            return await self._next(partial(self._streamed, writing, *arguments))
        return await self._next(partial(self.wrapped.request, *arguments))

    async def _streamed(
        self, writing: Writing, messages: Any, settings: Any, parameters: Any
    ) -> ModelResponse:
        """Only the request is streamed, so the run around it is the same as in ``run``."""
        writing.begin()
        async with self.wrapped.request_stream(messages, settings, parameters) as stream:
            async for event in stream:
                is_json = parameters.output_mode in ("native", "prompted")
                if (words := _words_in(event)) and not is_json:
                    await writing.add(words)
                elif thought := _thought_in(event):
                    await writing.think(*thought)
        return _whole(stream)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: Any,
        model_settings: Any,
        model_request_parameters: Any,
        run_context: Any = None,
    ) -> AsyncIterator[Any]:
        if record := await self._run.steps.find_response(self._next_key()):
            self._got_response()
            yield CompletedStreamedResponse(
                _response(record),
                model_request_parameters=model_request_parameters,
                replay_events=True,
            )
            return
        self._run.is_requesting = True
        arguments = (
            messages,
            self._with_no_retries(model_settings),
            model_request_parameters,
            run_context,
        )
        with calling(self.wrapped.model_id):
            async with self.wrapped.request_stream(*arguments) as stream:
                yield stream

        async def whole() -> ModelResponse:
            return _whole(stream)

        await self._next(whole)

    async def _next(self, request: Callable[[], Awaitable[ModelResponse]]) -> ModelResponse:
        with calling(self.wrapped.model_id):
            response: ModelResponse = await self._requests.once(self._next_key(), request)
        self._got_response()
        return response

    def _next_key(self) -> str:
        return f"model {self._requests.count + 1}"

    def _got_response(self) -> None:
        self._requests.count += 1
        self._run.is_requesting, self._run.has_response = False, True

    def _with_no_retries(self, settings: Any) -> Any:
        given = {**(self.wrapped.settings or {}), **(settings or {})}
        is_left = "max_retries" in (*given, *self.wrapped.unsupported_settings)
        return (
            settings
            if is_left or not self._run.is_retried
            else {**(settings or {}), "max_retries": 0}
        )


def _words_in(event: Any) -> str:
    if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
        return event.part.content
    is_text = isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta)
    return str(event.delta.content_delta) if is_text else ""


def _thought_in(event: Any) -> tuple[str, int] | None:
    """New reasoning, and the number of its part."""
    if isinstance(event, PartStartEvent) and isinstance(event.part, ThinkingPart):
        return event.part.content, event.index
    is_thought = isinstance(event, PartDeltaEvent) and isinstance(event.delta, ThinkingPartDelta)
    return (event.delta.content_delta or "", event.index) if is_thought else None


def _whole(stream: StreamedResponse) -> ModelResponse:
    if (response := stream.get()).state == "incomplete":
        raise ConnectionError(CUT_SHORT)
    return response


def _response(record: Record) -> Any:
    return load(record["result"])[0]
