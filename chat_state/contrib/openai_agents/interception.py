"""Wraps four functions of the SDK, which has no hook that can stand in for a request or a call.

The agents, tools and models stay the user's own, so the SDK checks and configures them as it always
does. Outside ``run`` each wrapper only calls the function that it wraps.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from functools import partial, wraps
from inspect import signature
from types import ModuleType
from typing import Any, NamedTuple

import agents.tool
from agents import ItemHelpers, ModelBehaviorError
from agents.run_internal import run_loop, tool_execution
from agents.run_internal.turn_preparation import get_model
from django.db.models import Model
from pydantic_core import to_jsonable_python

from chat_state.contrib.agents import (
    DraftBuilder,
    Record,
    Run,
    keep_from_inner_turns,
    keep_value,
    restore_value,
)
from chat_state.contrib.openai_agents.guardrails import (
    has_output_guardrails,
    has_parallel_input_guardrails,
)
from chat_state.contrib.openai_agents.levels import Level
from chat_state.contrib.openai_agents.streaming import streamed, tokens_of

_Outcome = agents.tool._FunctionToolInvocationResult
_REQUEST = signature(run_loop.get_new_response)


class _Place(NamedTuple):
    """Where in a run the current code is: its level, and whether it is inside a function tool."""

    level: Level
    failures: list[BaseException]
    """The errors that the model is told of, within the enclosing tool call."""
    is_in_function: bool = False


_place: ContextVar[_Place | None] = ContextVar("chat_state_agents", default=None)
keep_from_inner_turns(_place)


@contextmanager
def inside(level: Level, *, is_in_function: bool = False) -> Iterator[list[BaseException]]:
    outer = _place.set(place := _Place(level, [], is_in_function))
    try:
        yield place.failures
    finally:
        _place.reset(outer)


def _wrapping(module: ModuleType, name: str) -> Callable[[Callable[..., Any]], None]:
    def install(ours: Callable[..., Any]) -> None:
        theirs = getattr(module, name)

        @wraps(theirs)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            place = _place.get()
            return ours(theirs, place, *args, **kwargs) if place else theirs(*args, **kwargs)

        setattr(module, name, wrapper)

    return install


@_wrapping(run_loop, "get_new_response")
async def _request(theirs: Any, place: _Place, /, *args: Any, **kwargs: Any) -> Any:
    given = _REQUEST.bind(*args, **kwargs).arguments
    level, config = place.level, given["run_config"]
    model = given.get("model") or get_model(given["bindings"].execution_agent, config)
    given["tool_use_tracker"].record_model(model)
    ours: Any = copy(model)
    if place.is_in_function or not level.owns(config, given["context_wrapper"].usage):
        ours.get_response = partial(_counted, level.run, model, None, False)
        return await theirs(*args, **kwargs | {"model": ours})
    await level.note_results(given["input"])
    level.offer(given["all_tools"])
    draft_builder = level.run.draft_builder if level.top is level else None
    checks = has_output_guardrails, has_parallel_input_guardrails
    if draft_builder and any(has(given["bindings"].execution_agent, config) for has in checks):
        draft_builder.guard()
    send = partial(_counted, level.run, model, draft_builder, level.top is level)
    ours.get_response = lambda **request: level.request(partial(send, **request))
    return await theirs(*args, **kwargs | {"model": ours})


async def _counted(
    run: Run, model: Any, draft_builder: DraftBuilder | None, is_main: bool, /, **request: Any
) -> Any:
    sent = [request["system_instructions"], request["input"]]
    async with run.request([_name_of(model)], sent, is_main=is_main) as counted:
        send = (
            partial(streamed, model, draft_builder, counted)
            if draft_builder
            else model.get_response
        )
        response = await send(**request)
        counted.used(tokens_of(response.usage))
    return response


def _name_of(model: Any) -> str:
    """Return a model's name, such as "openai:gpt-5".

    The SDK's models have only their module to name their provider.
    """
    provider = type(model).__module__.rpartition(".")[2].partition("_")[0]
    return f"{provider}:{getattr(model, 'model', type(model).__name__)}"


@_wrapping(tool_execution, "_invoke_function_tool_with_metadata")
async def _call(theirs: Any, place: _Place, /, **given: Any) -> Any:
    level, context, invoke = place.level, given["context"], partial(theirs, **given)
    if place.is_in_function or not level.owns(context.run_config, context.usage):
        return await invoke()
    try:
        return await _call_once(level, given["function_tool"], context, invoke)
    except Exception as error:
        level.top.note_error(error)
        raise


async def _call_once(level: Level, tool: Any, context: Any, invoke: Callable[[], Any]) -> Any:
    run, key = level.run, level.key_of(context.tool_call_id)
    if refusal := run.approvals.refusal(key):
        return _Outcome(refusal, is_sdk_generated_error=True)
    outcomes, failures = [], list[BaseException]()

    async def work(inner: Level, is_in_function: bool) -> Record:
        with inside(inner, is_in_function=is_in_function) as failed:
            outcomes.append(await invoke())
        failures.extend(failed)
        is_misfit = is_in_function and any(isinstance(e, ModelBehaviorError) for e in failed)
        return _record(tool, context, outcomes[0]) | {"is_misfit": is_misfit}

    perform: Callable[[], Awaitable[Record]] = partial(work, level, True)
    if tool._is_agent_tool and not await run.steps.find(key):
        # Its own steps replay it, unless it has failed, and the model has been told so.
        run.approvals.taken(key)
        perform = partial(_given, await work(level.below(key, context.usage), False))
        if not failures:
            return outcomes[0]
    elif tool._is_agent_tool:
        await run.steps.recall_requests(key)
    # A guardrail may hide the result, so the history then takes it from the next request.
    is_noted = level.top is level and not tool.tool_output_guardrails
    record, is_new = await run.tool(key, perform, context.tool_call_id if is_noted else None)
    if not record.get("is_misfit"):
        run.approvals.taken(key)
    return outcomes[0] if is_new else _replay(record)


async def _given(record: Record) -> Record:
    return record


@_wrapping(agents.tool, "maybe_invoke_function_tool_failure_error_function")
async def _failure(theirs: Any, place: _Place, /, **given: Any) -> Any:
    """Return what the model is told of a tool's error, or None if the error must reach the turn.

    With None the SDK raises the error, instead of telling the model.
    """
    top, error = place.level.top, given["error"]
    top.note_error(error)
    if top.error_for_the_turn:
        return None
    place.failures.append(error)
    return await theirs(**given)


@_wrapping(agents.tool, "run_sync_tool")
async def _sync_tool(theirs: Any, place: _Place, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a sync tool as a sync handler is run, so that it can use the ORM."""
    return await place.level.run.call(partial(fn, *args, **kwargs))


def _record(tool: Any, context: Any, outcome: Any) -> Record:
    output, is_error = outcome.output, outcome.is_sdk_generated_error
    schema = {
        "output_json_schema": tool.output_json_schema,
        "output_type_adapter": tool._output_type_adapter,
    }
    try:
        sent = ItemHelpers.tool_call_output_item(
            context.tool_call, output, **{} if is_error else schema
        )["output"]
    except Exception as error:
        return {"not_kept": str(error)}
    if not isinstance(sent, str):
        return {"result": to_jsonable_python(output, exclude_none=True)}
    # A row's text may need a query, which a replay on the event loop could not make.
    kept = {} if isinstance(output, str | Model) else keep_value(output)
    failed = {"fields": {"outcome": "failed"}} if is_error else {}
    return {"result": sent, "value": kept, "is_error": is_error} | failed


def _replay(record: Record) -> Any:
    """Rebuild a call's outcome, with the tool's own value if possible, or else with its text."""
    try:
        value = restore_value(record["value"])
    except LookupError:
        value = record["result"]
    return _Outcome(value, is_sdk_generated_error=record.get("is_error", False))
