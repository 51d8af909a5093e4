"""Runs an agent of the OpenAI Agents SDK in a turn, on the conversation's history."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any

from agents import Agent, FunctionTool, RunConfig, Runner, RunResult
from pydantic_core import to_jsonable_python

from chat_state import Thread
from chat_state.contrib._agents.approvals import DENIED
from chat_state.contrib._agents.client_tools import ClientTools
from chat_state.contrib._agents.dialect import as_text
from chat_state.contrib._agents.reply import Call, Reply, Usage, call_of
from chat_state.contrib._agents.run import Ask, Event, Options, Run
from chat_state.contrib._agents.stream import Stream
from chat_state.contrib._agents.writing import Writing
from chat_state.contrib.openai_agents import interception
from chat_state.contrib.openai_agents.dialect import OpenAIAgents
from chat_state.contrib.openai_agents.levels import Level
from chat_state.contrib.openai_agents.session import Session

__all__ = ["Call", "Reply", "Session", "Stream", "Usage", "run", "stream"]


async def run(
    thread: Thread,
    agent: Agent[Any],
    event: Event,
    *,
    prompt: Sequence[Any] | str = (),
    history: int = 50,
    history_size: int = 200_000,
    name: str = "agent",
    approval: Mapping[str, Any] | None = None,
    ask: Ask | None = None,
    **options: Any,
) -> Reply:
    """Answer a message, or go on after a click on ``on_action(name)``.

    ``prompt`` adds to the turn's messages, as images do. ``approval`` has options for
    ``thread.approval``, ``ask`` words its question, and the rest are ``Runner.run``'s.
    """
    given = Options(prompt, history, history_size, name, approval, ask)
    return await _run(thread, agent, event, given, options)


def stream(
    thread: Thread,
    agent: Agent[Any],
    event: Event,
    *,
    prompt: Sequence[Any] | str = (),
    history: int = 50,
    history_size: int = 200_000,
    name: str = "agent",
    approval: Mapping[str, Any] | None = None,
    ask: Ask | None = None,
    client_tools: Collection[str] = (),
    **options: Any,
) -> Stream:
    """As ``run``, but the answer comes while it is written. Give it to ``thread.areply``.

    ``client_tools`` names the tools of a web chat's own client that the model may call.
    """
    given = Options(prompt, history, history_size, name, approval, ask, client_tools)
    return Stream(partial(_run, thread, agent, event, given, options))


async def _run(
    thread: Thread,
    agent: Agent[Any],
    event: Event,
    given: Options,
    options: dict[str, Any],
    writing: Writing | None = None,
) -> Reply:
    given = given._replace(prompt=to_jsonable_python(given.prompt))
    ours, run_config = Run(thread, event, OpenAIAgents(), given, writing), options.get("run_config")
    # One of its own, by which this run's requests are told from those of a guardrail's agent.
    config = (
        copy(run_config) if isinstance(run_config, RunConfig) else RunConfig(**run_config or {})
    )
    options["run_config"] = config
    if ours.client.tools:
        agent = agent.clone(tools=[*agent.tools, *_tools_of(ours.client)])

    async def framework(items: list[Any]) -> Any:
        if config.reasoning_item_id_policy == "omit":
            items = [_without_id(i) if i.get("type") == "reasoning" else i for i in items]
        with interception.inside(top := Level(ours, config)):
            try:
                result = await Runner.run(agent, items, **options)
                while await _go_on(top, result):
                    result = await Runner.run(agent, await _decided(top, result), **options)
            except Exception as error:
                raise top.error_for_the_turn or error  # noqa: B904  # The SDK wraps it.
        return result.final_output

    return await ours.answer(framework)


def _tools_of(client: ClientTools) -> list[FunctionTool]:
    async def hand_over(context: Any, arguments: str) -> str:
        result, error = client.outcome(context.tool_call_id)
        return as_text(result) if error is None else f"The tool failed: {error}"

    return [
        FunctionTool(*offered, hand_over, strict_json_schema=False, needs_approval=True)
        for offered in client.tools.values()
    ]


def _without_id(item: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in item.items() if key != "id"}


async def _go_on(top: Level, result: RunResult) -> bool:
    outputs = (item for item in result.new_items if item.type != "tool_approval_item")
    await top.note_results([item.to_input_item() for item in outputs])
    return bool(result.interruptions)


async def _decided(top: Level, result: RunResult) -> Any:
    """The run's state, with what people have said of each call that it waits for."""
    calls = [call_of(str(each.name), each.arguments) for each in result.interruptions]
    keys = top.keys_of(
        [(str(e.call_id), c) for e, c in zip(result.interruptions, calls, strict=True)]
    )
    decisions, state = (
        await top.run.decisions(dict(zip(keys, calls, strict=True))),
        result.to_state(),
    )
    for key, interruption in zip(keys, result.interruptions, strict=True):
        if decisions[key]:
            state.approve(interruption)
        else:
            state.reject(interruption, rejection_message=DENIED)
    return state
