"""Runs a pydantic-ai agent in a turn, on the conversation's history."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    DeferredToolResults,
    ModelHTTPError,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolDenied,
    ToolReturn,
    ToolReturnPart,
    UserContent,
    UserPromptPart,
)
from pydantic_ai.capabilities import AbstractCapability, ReinjectSystemPrompt
from pydantic_ai.exceptions import ToolFailedError, ToolRetryError

from chat_state import Thread, TranscriptEntry
from chat_state.contrib._agents import (
    BUSY,
    DENIED,
    GO_ON,
    Event,
    NeedsApproval,
    Reply,
    Run,
    from_first_prompt,
    stored_by,
)
from chat_state.exceptions import RetryLater

__all__ = ["Reply", "run"]

_FRAMEWORK = "pydantic_ai"


async def run(
    thread: Thread,
    agent: Agent[Any, Any],
    event: Event,
    *,
    prompt: Sequence[UserContent] | str = (),
    history: int = 50,
    name: str = "agent",
    approval: Mapping[str, Any] | None = None,
    **options: Any,
) -> Reply:
    """Answer a message, or go on after a click on ``on_action(name)``.

    ``prompt`` adds to the turn's messages, as images do. ``approval`` has options for
    ``thread.approval``, and the rest are ``agent.run``'s.
    """
    ours = Run(thread, event, name, _FRAMEWORK)
    added: list[ModelMessage] = [ModelRequest([UserPromptPart(prompt)])] if prompt else []
    messages = from_first_prompt([*_messages(await ours.history(history)), *added], _is_prompt)
    is_asked = messages and isinstance(messages[-1], ModelRequest)
    capabilities = [_Steps(ours), ReinjectSystemPrompt(), *options.pop("capabilities", ())]
    try:
        result = await agent.run(
            None if is_asked else GO_ON,
            message_history=messages,
            capabilities=capabilities,
            **options,
        )
    except NeedsApproval as needed:
        return await ours.ask(needed, _dump(added), approval or {})
    except ModelHTTPError as error:
        if error.status_code in BUSY and error.retry_after:
            raise RetryLater(error.retry_after) from error
        raise
    new = result.new_messages()
    first_response = next(n for n, each in enumerate(new) if isinstance(each, ModelResponse))
    return await ours.finish(result.output, _dump([*added, *new[first_response:]]))


def _dump(messages: list[ModelMessage]) -> Any:
    return ModelMessagesTypeAdapter.dump_python(messages, mode="json")


def _load(stored: Any) -> list[Any]:
    return ModelMessagesTypeAdapter.validate_python(stored)


def _is_prompt(message: ModelMessage) -> bool:
    return all(isinstance(part, UserPromptPart) for part in message.parts)


def _messages(entries: list[TranscriptEntry]) -> Iterator[ModelMessage]:
    for entry in entries:
        if (stored := stored_by(_FRAMEWORK, entry)) is not None:
            yield from _load(stored)
        elif entry.text and entry.role == "user":
            yield ModelRequest([UserPromptPart(entry.text, timestamp=entry.created_at)])
        elif entry.text and entry.role == "assistant":
            yield ModelResponse([TextPart(entry.text)], timestamp=entry.created_at)


@dataclass
class _Steps(AbstractCapability[Any]):
    run: Run

    async def wrap_model_request(self, ctx: Any, *, request_context: Any, handler: Any) -> Any:
        async def request() -> Any:
            return _dump([await handler(request_context)])

        return _load(await self.run.model_step(request))[0]

    async def wrap_tool_execute(
        self, ctx: Any, *, call: ToolCallPart, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        async def execute() -> Any:
            try:
                result = await handler(args)
            except ToolRetryError as refusal:  # The model's next response depends on it.
                return _dump([ModelRequest([refusal.tool_retry])])
            except ToolFailedError as failure:
                return _dump([ModelRequest([failure.tool_failed])])
            result = result if isinstance(result, ToolReturn) else ToolReturn(result)
            value = ToolReturnPart(call.tool_name, result.return_value, metadata=result.metadata)
            return _dump([ModelRequest([value, UserPromptPart(result.content or "")])])

        if self.run.is_denied(call.tool_call_id):
            return DENIED
        value, *extra = _load(await self.run.tool_step(call.tool_call_id, execute))[0].parts
        if not extra:
            raise (ToolFailedError if value.outcome == "failed" else ToolRetryError)(value)
        return ToolReturn(value.content, content=extra[0].content or None, metadata=value.metadata)

    async def handle_deferred_tool_calls(
        self, ctx: Any, *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        calls = {c.tool_call_id: (c.tool_name, c.args_as_dict()) for c in requests.approvals}
        decisions = self.run.decisions(calls)
        return requests.build_results(
            approvals={id_: yes or ToolDenied(DENIED) for id_, yes in decisions.items()}
        )
