"""The capability that makes each request to the model a step, and asks for approvals."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from copy import copy
from dataclasses import dataclass, field
from hashlib import sha256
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
from pydantic_ai.models._request_timeout import open_request_stream
from pydantic_ai.models.wrapper import WrapperModel

from chat_state.contrib.agents import (
    CutShort,
    DraftBuilder,
    Record,
    Request,
    Run,
    as_text,
    call_of,
    must_reach_the_turn,
    tool_key,
)
from chat_state.contrib.pydantic_ai.counting import count, names_of, noting_output
from chat_state.contrib.pydantic_ai.dialect import dump, load
from chat_state.contrib.pydantic_ai.guardrails import has_output_guardrails


@dataclass
class Requests(AbstractCapability[Any]):
    """The capability that makes each model request a step, and asks for approvals.

    It comes after the user's capabilities, which may decide an approval themselves.
    """

    run: Run
    history: list[Any]
    usage: RunUsage
    output_type: object
    """The run's own output type, if it was given one."""
    count: int = 0
    """The number of model responses so far."""
    outages: dict[str, Exception] = field(default_factory=dict)
    """By call id: the outage that its tool has raised, which no hook of the user's may hide."""
    _summaries: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.usage_before = copy(self.usage)
        """The run's usage at the end of what its earlier turns did."""
        self.usage_seen = copy(self.usage)
        """The run's usage when the last step ended."""

    def key_of(self, call_id: str) -> str:
        return tool_key(self.count, call_id)

    def get_wrapper_model(self, model: Model) -> Model:
        return _Stepped(model, self)

    async def prepare_model_request(self, ctx: Any, request_context: Any) -> Any:
        if self.run.draft_builder and has_output_guardrails(ctx, self.output_type):
            output_tools = request_context.model_request_parameters.output_tools
            self.run.draft_builder.guard({tool.name for tool in output_tools})
        tools = request_context.model_request_parameters.function_tools
        self.run.approvals.offer({tool.name: tool.parameters_json_schema for tool in tools})
        # A compaction asks this model, and not its wrapper.
        if not isinstance(request_context.model, _Compacting):
            request_context.model = _Compacting(request_context.model, self)
        return request_context

    async def once(
        self, key: str, model: Model, sent: Any, send: Callable[[Request], Awaitable[ModelResponse]]
    ) -> Any:
        """Send a request and keep its response as a step, or return the response kept earlier."""
        if record := await self.run.find_response(key):
            return _response(record)
        async with self.run.request(names_of(model), sent) as request:
            count(request, model, response := await send(request))
        await self.keep(key, response)
        return response

    async def keep(self, key: str, response: ModelResponse) -> None:
        usage = [1, response.usage.input_tokens, response.usage.output_tokens]
        messages = dump([response])
        await self.run.steps.keep(key, {"result": messages, "usage": usage}, messages)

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
            await self.run.notes.compacted(str(self.count), dump(before))
        self._summaries = summaries | _summaries_in([response])
        await self.run.notes.response(self.count, dump([response]))

    async def on_tool_execute_error(
        self, ctx: Any, *, call: Any, tool_def: Any, args: Any, error: Exception
    ) -> Any:
        if must_reach_the_turn(error):
            self.outages[call.tool_call_id] = error
        raise error

    async def handle_deferred_tool_calls(
        self, ctx: Any, *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        keys = {call.tool_call_id: self.key_of(call.tool_call_id) for call in requests.approvals}
        calls = {keys[c.tool_call_id]: call_of(c.tool_name, c.args) for c in requests.approvals}
        refusals = await self.run.refusals(calls)
        return requests.build_results(
            approvals={
                id_: ToolDenied(refusal) if (refusal := refusals[key]) else True
                for id_, key in keys.items()
            }
        )


def _summaries_in(messages: list[Any]) -> set[str]:
    parts = (part for message in messages for part in message.parts)
    return {repr(part) for part in parts if isinstance(part, CompactionPart)}


class _Compacting(WrapperModel):
    def __init__(self, wrapped: Model, requests: Requests) -> None:
        super().__init__(wrapped)
        self._requests = requests

    async def compact_messages(self, request_context: Any, *, instructions: Any = None) -> Any:
        """Compact the messages in a step whose key has a digest of the history.

        After a click the history may be longer, and then needs another summary.
        """
        history = sha256(as_text(self._requests.history).encode()).hexdigest()[:16]
        return await self._requests.once(
            f"compaction {self._requests.count} {history}",
            self.wrapped,
            request_context.messages,
            lambda _: self.wrapped.compact_messages(request_context, instructions=instructions),
        )


class _Stepped(WrapperModel):
    def __init__(self, wrapped: Model, requests: Requests) -> None:
        super().__init__(wrapped)
        self._requests, self._run = requests, requests.run

    async def request(
        self, messages: Any, model_settings: Any, model_request_parameters: Any
    ) -> Any:
        arguments = messages, self._with_no_retries(model_settings), model_request_parameters

        async def send(request: Request) -> ModelResponse:
            if (
                draft_builder := self._run.draft_builder
            ) and model_request_parameters.allow_text_output:
                return await self._streamed(request, draft_builder, *arguments)
            return await self.wrapped.request(*arguments)

        response = await self._requests.once(self._next_key(), self.wrapped, messages, send)
        self._requests.count += 1
        return response

    async def _streamed(
        self,
        request: Request,
        draft_builder: DraftBuilder,
        messages: Any,
        settings: Any,
        parameters: Any,
    ) -> ModelResponse:
        """Stream one request into the draft. The run around it is the same as in ``run``."""
        draft_builder.begin()
        opening = open_request_stream(self.wrapped, messages, settings, parameters)
        async with noting_output(request, opening) as stream:
            async for event in stream:
                is_json = parameters.output_mode in ("native", "prompted")
                if (words := _words_in(event)) and not is_json:
                    await draft_builder.add(words)
                elif thought := _thought_in(event):
                    await draft_builder.think(*thought)
        return _whole(stream)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: Any,
        model_settings: Any,
        model_request_parameters: Any,
        run_context: Any = None,
    ) -> AsyncIterator[Any]:
        if record := await self._run.find_response(key := self._next_key()):
            self._requests.count += 1
            yield CompletedStreamedResponse(
                _response(record),
                model_request_parameters=model_request_parameters,
                replay_events=True,
            )
            return
        settings = self._with_no_retries(model_settings)
        arguments = messages, settings, model_request_parameters, run_context
        async with self._run.request(names_of(self.wrapped), messages) as request:
            async with noting_output(request, self.wrapped.request_stream(*arguments)) as stream:
                yield stream
            count(request, self.wrapped, response := _whole(stream))
        await self._requests.keep(key, response)
        self._requests.count += 1

    def _next_key(self) -> str:
        return f"model {self._requests.count + 1}"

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
        raise CutShort
    return response


def _response(record: Record) -> Any:
    return load(record["result"])[0]
