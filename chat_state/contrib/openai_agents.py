"""A session of the OpenAI Agents SDK on the transcript, and its runs as steps of a turn."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any, NoReturn

from agents import (
    Agent,
    FunctionTool,
    Model,
    ModelResponse,
    RunConfig,
    Runner,
    SessionABC,
    ToolOutputFileContent,
    ToolOutputImage,
    ToolOutputText,
    Usage,
    UserError,
)
from openai import APIStatusError
from openai.types.responses import ResponseOutputItem
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from chat_state import Thread, TranscriptEntry
from chat_state.contrib import _agents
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
from chat_state.exceptions import ChatStateError, RetryLater

__all__ = ["Reply", "Session", "run"]

_FRAMEWORK = "openai_agents"
# A transcript is only appended to, so these stand in it for what a session takes away.
_POP, _CLEAR = "pop", "clear"
_OUTPUT = TypeAdapter(list[ResponseOutputItem])
_USAGE = TypeAdapter(Usage)
_CONTENT = TypeAdapter(ToolOutputText | ToolOutputImage | ToolOutputFileContent)


async def run(
    thread: Thread,
    agent: Agent[Any],
    event: Event,
    *,
    prompt: Sequence[Any] | str = (),
    history: int = 50,
    name: str = "agent",
    approval: Mapping[str, Any] | None = None,
    run_config: RunConfig | None = None,
    **options: Any,
) -> Reply:
    """Answer a message, or go on after a click on ``on_action(name)``.

    ``prompt`` adds to the turn's messages, as images do. ``approval`` has options for
    ``thread.approval``, and the rest are ``Runner.run``'s.
    """
    ours, config = Run(thread, event, name, _FRAMEWORK), run_config or RunConfig()
    added = [{"role": "user", "content": to_jsonable_python(prompt)}] if prompt else []
    items: list[Any] = [*_items(await ours.history(history)), *added]
    if not items or items[-1].get("role") != "user":
        items.append({"role": "user", "content": GO_ON})
    agent, options["run_config"] = _Steps(ours, config).agent(agent), replace(config, model=None)
    try:
        result = await Runner.run(agent, items, **options)
        while asked := {str(each.call_id): each for each in result.interruptions}:
            calls = {
                id_: (str(c.name), json.loads(c.arguments or "{}")) for id_, c in asked.items()
            }
            state = result.to_state()
            for id_, is_approved in ours.decisions(calls).items():
                state.approve(asked[id_]) if is_approved else state.reject(
                    asked[id_], rejection_message=DENIED
                )
            result = await Runner.run(agent, state, **options)
    except NeedsApproval as needed:
        return await ours.ask(needed, added, approval or {})
    except (APIStatusError, UserError) as error:
        _raise_as_ours(error)
    new = [item.to_input_item() for item in result.new_items if item.type != "tool_approval_item"]
    return await ours.finish(result.final_output, to_jsonable_python([*added, *new]))


def _raise_as_ours(error: APIStatusError | UserError) -> NoReturn:
    if isinstance(error, APIStatusError) and error.status_code in BUSY:
        with suppress(KeyError, ValueError):
            raise RetryLater(float(error.response.headers["retry-after"])) from error
    # The SDK wraps what a tool's step raises, and an outage must not count as the turn's failure.
    raise error.__cause__ if isinstance(error.__cause__, ChatStateError) else error


class Session(SessionABC):
    """For a ``Runner.run(agent, message.text, session=Session(thread))`` of your own."""

    def __init__(self, thread: Thread, *, history: int = 50) -> None:
        self.session_id = thread.conversation
        self._thread, self._history = thread, history

    async def get_items(self, limit: int | None = None) -> list[Any]:
        """The conversation so far, without the message that is about to be the run's input."""
        entries = await _agents.history(self._thread, self._history)
        items = _items(entries[:-1] if await self._incoming() else entries)
        return items if limit is None else _paired(items[max(0, len(items) - limit) :])

    async def add_items(self, items: list[Any]) -> None:
        """Append them as one entry. The turn's own message is there already."""
        incoming = {"role": "user", "content": await self._incoming()}
        if new := to_jsonable_python([item for item in items if item != incoming]):
            said = (item["content"] for item in new if item.get("role") == "assistant")
            parts = (part for content in said if isinstance(content, list) for part in content)
            await self._append("".join(part.get("text", "") for part in parts), new)

    async def pop_item(self) -> Any:
        """Hide the newest item from later reads, and return it."""
        if items := _items(await _agents.history(self._thread, self._history)):
            await self._append("", _POP)
        return items[-1] if items else None

    async def clear_session(self) -> None:
        """Hide all items from later reads. ``erase_conversation`` deletes them."""
        await self._append("", _CLEAR)

    async def _append(self, text: str, stored: Any) -> None:
        await self._thread.transcript.aappend(text, data={_FRAMEWORK: stored})

    async def _incoming(self) -> str | None:
        own = (
            e for e in await self._thread.transcript.alast(1) if e.turn_id == self._thread.turn_id
        )
        return next((entry.text for entry in own if entry.turn_id and entry.role == "user"), None)


def _items(entries: Iterable[TranscriptEntry]) -> list[Any]:
    items: list[Any] = []
    for entry in entries:
        if (stored := stored_by(_FRAMEWORK, entry)) in (_POP, _CLEAR):
            items = _paired(items)[:-1] if stored == _POP else []
        elif stored is not None:
            items += stored
        elif entry.text and entry.role in ("user", "assistant"):
            items.append({"role": entry.role, "content": entry.text})
    return from_first_prompt(_paired(items), lambda item: item.get("role") == "user")


def _paired(items: list[Any]) -> list[Any]:
    """Without any call or result whose other half is gone, which an API would refuse."""
    halves = {(item.get("type"), item.get("call_id")) for item in items}
    return [
        item
        for item in items
        if not item.get("type", "").startswith("function_call")
        or {("function_call", item["call_id"]), ("function_call_output", item["call_id"])} <= halves
    ]


class _Steps:
    """Copies agents, with each model request and function call as a step."""

    def __init__(self, ours: Run, config: RunConfig) -> None:
        self._run, self._config, self._copies = ours, config, dict[int, Agent[Any]]()

    def agent(self, agent: Agent[Any]) -> Agent[Any]:
        if id(agent) not in self._copies:
            self._copies[id(agent)] = own = copy(agent)
            model = self._config.model or agent.model
            model = (
                model if isinstance(model, Model) else self._config.model_provider.get_model(model)
            )
            own.model = _SteppedModel(self._run, model)
            own.tools = [self._tool(t) if isinstance(t, FunctionTool) else t for t in agent.tools]
            own.handoffs = [self._handoff(each) for each in agent.handoffs]
        return self._copies[id(agent)]

    def _handoff(self, handoff: Any) -> Any:
        async def invoke(*arguments: Any) -> Agent[Any]:
            return self.agent(await handoff.on_invoke_handoff(*arguments))

        return (
            self.agent(handoff)
            if isinstance(handoff, Agent)
            else replace(handoff, on_invoke_handoff=invoke)
        )

    def _tool(self, tool: FunctionTool) -> FunctionTool:
        async def invoke(context: Any, arguments: str) -> Any:
            async def call() -> Any:
                output = await tool.on_invoke_tool(context, arguments)
                is_json = tool.output_json_schema or _is_content(output)
                return to_jsonable_python(output, exclude_none=True) if is_json else str(output)

            is_denied = self._run.is_denied(context.tool_call_id)
            return DENIED if is_denied else await self._run.tool_step(context.tool_call_id, call)

        own = copy(tool)
        own.on_invoke_tool = invoke
        return own


def _is_content(output: Any) -> bool:
    """Whether the SDK sends it as images, files and text. It sends all else as its ``str``."""
    with suppress(ValueError):
        parts = output if isinstance(output, list | tuple) else [output]
        return bool([_CONTENT.validate_python(part) for part in parts])
    return False


class _SteppedModel(Model):
    def __init__(self, ours: Run, model: Model) -> None:
        self._run, self._model = ours, model

    async def get_response(self, *arguments: Any, **options: Any) -> ModelResponse:
        async def request() -> Any:
            response = await self._model.get_response(*arguments, **options)
            output = [item.model_dump(mode="json", exclude_unset=True) for item in response.output]
            return [output, _USAGE.dump_python(response.usage, mode="json"), response.response_id]

        output, usage, id_ = await self._run.model_step(request)
        return ModelResponse(_OUTPUT.validate_python(output), _USAGE.validate_python(usage), id_)

    def stream_response(self, *arguments: Any, **options: Any) -> Any:
        return self._model.stream_response(*arguments, **options)

    def get_default_model_settings(self) -> Any:
        return self._model.get_default_model_settings()

    def get_retry_advice(self, request: Any) -> Any:
        return self._model.get_retry_advice(request)
