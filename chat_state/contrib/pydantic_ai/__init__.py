"""Runs a pydantic-ai agent in a turn, on the conversation's history."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from pydantic_ai import Agent, ModelRequest, RunUsage, UserContent, UserPromptPart
from pydantic_ai.capabilities import ReinjectSystemPrompt

from chat_state import Thread
from chat_state.contrib._agents.reply import Call, Reply, Usage
from chat_state.contrib._agents.run import Ask, Event, Options, Run
from chat_state.contrib._agents.stream import Stream
from chat_state.contrib._agents.writing import Writing
from chat_state.contrib.pydantic_ai.dialect import PydanticAI, dump, load
from chat_state.contrib.pydantic_ai.requests import Requests
from chat_state.contrib.pydantic_ai.tools import Tools, toolset_of
from chat_state.process.offload import UserCodeExecutor

__all__ = ["Call", "Reply", "Stream", "Usage", "run", "stream"]


async def run(
    thread: Thread,
    agent: Agent[Any, Any],
    event: Event,
    *,
    prompt: Sequence[UserContent] | str = (),
    history: int = 50,
    history_size: int = 200_000,
    name: str = "agent",
    approval: Mapping[str, Any] | None = None,
    ask: Ask | None = None,
    **options: Any,
) -> Reply:
    """Answer a message, or go on after a click on ``on_action(name)``.

    ``prompt`` adds to the turn's messages, as images do. ``approval`` has options for
    ``thread.approval``, ``ask`` words its question, and the rest are ``agent.run``'s.
    """
    given = Options(prompt, history, history_size, name, approval, ask)
    return await _run(thread, agent, event, given, options)


def stream(
    thread: Thread,
    agent: Agent[Any, Any],
    event: Event,
    *,
    prompt: Sequence[UserContent] | str = (),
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
    agent: Agent[Any, Any],
    event: Event,
    given: Options,
    options: dict[str, Any],
    writing: Writing | None = None,
) -> Reply:
    if given.prompt:
        [request] = dump([ModelRequest([UserPromptPart(given.prompt)])])
        given = given._replace(prompt=request["parts"][0]["content"])
    ours = Run(thread, event, PydanticAI(), given, writing)
    theirs, counted = options.pop("capabilities", None) or (), options.pop("usage", None)
    if ours.client.tools:
        options["toolsets"] = [*(options.get("toolsets") or ()), toolset_of(ours.client)]

    async def framework(messages: list[Any]) -> Any:
        # A replay must not count again what an earlier turn has added to the caller's usage.
        usage = RunUsage() + counted if counted and not ours.steps.carried else RunUsage()
        requests = Requests(ours, messages, usage, options.get("output_type"))
        capabilities = [Tools(ours, requests), ReinjectSystemPrompt(), *theirs, requests]
        try:
            with Agent.using_thread_executor(UserCodeExecutor()):
                result = await agent.run(
                    message_history=load(messages),
                    capabilities=capabilities,
                    usage=usage,
                    **options,
                )
        finally:
            spent[:] = [usage - requests.usage_before]
        if isinstance(last := result.all_messages()[-1], ModelRequest):
            await ours.notes.request(requests.count, dump([last]))
        return result.output

    spent: list[RunUsage] = []
    try:
        return await ours.answer(framework)
    finally:
        if counted is not None and spent:
            counted.incr(spent[0])
