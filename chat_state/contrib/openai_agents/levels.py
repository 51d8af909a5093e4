"""The steps of one ``Runner.run``: the run itself, or that of an agent which is its tool."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from agents import FunctionTool, ModelResponse, ModelTimeoutError, RunConfig, Usage
from agents.models._retry_runtime import (
    provider_managed_retries_disabled,
    should_disable_provider_managed_retries,
)
from openai import APIConnectionError
from openai.types.responses import Response
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from chat_state.contrib.agents import (
    Call,
    CannotReplay,
    Record,
    RequestedCall,
    Result,
    Run,
    must_reach_the_turn,
    tool_key,
)
from chat_state.contrib.openai_agents.dialect import Items

_USAGE, _DIALECT = TypeAdapter(Usage), Items()
_OTHER_LOCAL_CALLS = (
    "computer_call",
    "custom_tool_call",
    "shell_call",
    "local_shell_call",
    "apply_patch_call",
)
_STREAMED = (
    "In run(), an agent with as_tool(on_stream=...) can call no tool, "
    "since a rerun would repeat the call."
)


class Level:
    """Tracks the requests and calls of the top agent, or of an agent that is used as a tool.

    A guardrail or a function tool may run agents of its own. Those belong to no level.
    """

    def __init__(
        self, run: Run, config: RunConfig | None, parent: "Level | None" = None, prefix: str = ""
    ) -> None:
        self.run, self._config, self._prefix = run, config, prefix
        self.top: Level = parent.top if parent else self
        self.usage: Usage | None = None
        """Below the top: the ``Usage`` object that this level's run shares with its tool call.

        No other run has that object.
        """
        self.error_for_the_turn: Exception | None = None
        """At the top: an error that a tool raised, and that the model must not be shown."""
        self._count, self._calls, self._below = 0, dict[str, RequestedCall](), dict[str, Level]()

    def owns(self, config: RunConfig | None, usage: Usage) -> bool:
        return config is self._config if self.top is self else usage is self.usage

    def below(self, key: str, usage: Usage) -> "Level":
        """Return the level of the agent behind a call. The same level goes on after an approval."""
        level = self._below.setdefault(key, Level(self.run, None, self, f"{key} / "))
        level.usage = usage
        return level

    def note_error(self, error: Exception) -> None:
        is_unreachable = isinstance(error, APIConnectionError | ModelTimeoutError)
        if self.error_for_the_turn is None and (is_unreachable or must_reach_the_turn(error)):
            self.error_for_the_turn = error

    # Calls

    def key_of(self, call_id: str) -> str:
        if call_id not in self._calls:
            raise CannotReplay(_STREAMED)
        return self._prefix + tool_key(self._count, call_id)

    def keys_of(self, calls: list[tuple[str, Call]]) -> list[str]:
        """Return the keys of calls at any level. Two levels may have given calls the same id."""
        keys: list[str] = []
        for call_id, call in calls:
            found = (key for key in self._keys(call_id, call) if key not in keys)
            if (key := next(found, None)) is None:
                raise CannotReplay(_STREAMED)
            keys.append(key)
        return keys

    def _keys(self, call_id: str, call: Call) -> Iterator[str]:
        if (asked := self._calls.get(call_id)) and asked.call.arguments == call.arguments:
            yield self.key_of(call_id)
        for key, level in self._below.items():
            if key.startswith(self._prefix + tool_key(self._count, "")):
                yield from level._keys(call_id, call)

    async def note_results(self, items: list[Any]) -> None:
        """Write the results that no step has given, such as a handoff's or a guardrail's."""
        results: dict[str, Result] = {}
        for item in reversed(items if self.top is self else []):
            if any(each.id in self._calls for each in _DIALECT.calls_in(item)):
                break
            results |= {p.id: p for p in _DIALECT.split(item) if isinstance(p, Result)}
        for call_id in self._calls:
            if call_id in results:
                await self.run.notes.result(results[call_id])

    # Requests

    def offer(self, tools: list[Any]) -> None:
        schemas = {t.name: t.params_json_schema for t in tools if isinstance(t, FunctionTool)}
        self.run.approvals.offer(schemas, self._prefix.removesuffix(" / "))

    async def request(self, send: Callable[[], Awaitable[ModelResponse]]) -> ModelResponse:
        run, is_top, key = self.run, self.top is self, f"{self._prefix}model {self._count + 1}"
        if record := await run.find_response(key):
            response = _response(record)
        else:
            with provider_managed_retries_disabled(
                run.is_retried or should_disable_provider_managed_retries()
            ):
                response = await send()
            record = _record(response)
            await run.steps.keep(key, record, record["result"][0])
        items = to_jsonable_python(response.to_input_items())
        self._count += 1
        self._calls = {each.id: each for item in items for each in _DIALECT.calls_in(item)}
        _refuse_other_local_calls(items)
        if is_top:
            await run.notes.response(self._count, items)
        return response


def _refuse_other_local_calls(items: list[Any]) -> None:
    """Raise ``CannotReplay`` for a call of a local tool that is no function, such as a shell.

    A hosted tool's call comes with its output, and so passes.
    """
    answered = {item.get("call_id") for item in items if item.get("type", "").endswith("_output")}
    for item in items:
        if item.get("type") in _OTHER_LOCAL_CALLS and item.get("call_id") not in answered:
            raise CannotReplay(
                f"run() cannot make a {item['type']} safe to replay. "
                "Give the agent a function tool for it."
            )


def _record(response: ModelResponse) -> Record:
    output = [
        item
        if isinstance(item, dict)
        else item.model_dump(mode="json", exclude_unset=True, by_alias=True, warnings=False)
        for item in response._ordered_output()
    ]
    usage = response.usage
    return {
        "result": [output, _USAGE.dump_python(usage, mode="json"), response.response_id],
        "usage": [usage.requests or 1, usage.input_tokens, usage.output_tokens],
        "rest": {"end_turn": response.end_turn, "checkpoint_reason": response.checkpoint_reason},
    }


def _response(record: Record) -> ModelResponse:
    """Rebuild a response from its record as the client builds one, with no validation."""
    output, usage, response_id = record["result"]
    return ModelResponse._from_provider_output(
        output=Response.construct(output=output).output,
        usage=_USAGE.validate_python(usage),
        response_id=response_id,
        **record.get("rest", {}),
    )
